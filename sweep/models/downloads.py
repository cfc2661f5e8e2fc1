"""Published weights. Nothing is contacted for a file that is already cached."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

import torch.hub

from sweep.errors import InputError, describe

# torch.hub's own pattern also takes the end of "mae-300e.pth" for a digest. A date is none either.
_DIGEST = re.compile(r"-(?!20[12]\d[01]\d[0-3]\d\.)([a-f0-9]{8,})\.")


@dataclass(frozen=True)
class HubFile:
    """A file of a Hugging Face repository, or the first of `alternatives` where the repository lacks it."""

    repository: str
    filename: str = "model.safetensors"
    alternatives: tuple[str, ...] = ("pytorch_model.bin",)

    def __str__(self) -> str:
        return f"https://huggingface.co/{self.repository}/resolve/main/{self.filename}"

    def cached(self) -> Path | None:
        os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
        import huggingface_hub

        found = (huggingface_hub.try_to_load_from_cache(self.repository, name) for name in self._names)
        return next((Path(file) for file in found if isinstance(file, str)), None)

    def fetch(self) -> Path:
        if cached := self.cached():
            return cached
        import huggingface_hub

        for name in self._names:
            try:
                return Path(huggingface_hub.hf_hub_download(self.repository, name))
            except Exception as error:
                reason = type(error).__name__
                if not isinstance(error, huggingface_hub.errors.RemoteEntryNotFoundError):
                    break
        if self.filename.endswith(".json"):
            raise InputError(f"cannot download {self} ({reason}); check the model's name and the connection")
        raise InputError(
            f"cannot download its weights ({reason}); "
            f"fetch {self}, put it anywhere, and give its path as this model's `weights`"
        )

    @property
    def _names(self) -> tuple[str, ...]:
        return self.filename, *self.alternatives


@dataclass(frozen=True)
class WebFile:
    """Cached where torchvision keeps its own, and checked against the start of its SHA-256 where its name has that."""

    url: str

    def __str__(self) -> str:
        return self.url

    def cached(self) -> Path | None:
        return self._path if self._path.is_file() else None

    def fetch(self) -> Path:
        if not (path := self._path).is_file():
            digest = _DIGEST.search(path.name)
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                torch.hub.download_url_to_file(self.url, str(path), digest[1] if digest else None, progress=False)
            except Exception as error:
                raise InputError(
                    f"cannot download its weights ({describe(error)}); fetch {self} and save it as {path}, "
                    "or give its path as this model's `weights`"
                ) from None
        return path

    @property
    def _path(self) -> Path:
        return Path(torch.hub.get_dir()) / "checkpoints" / self.url.rpartition("/")[2]
