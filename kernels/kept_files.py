"""Files in the cache that spare later runs some work: exported graphs, and choices of back end."""

import contextlib
import os
import re
from pathlib import Path

_KEPT_BYTES = 2 * 2**30


def keep(content: bytes, file: Path, *, replace: bool = True) -> None:
    """Writes a file whole. The oldest ones make room, and a folder that cannot be written to only costs time."""
    draft = file.with_suffix(f".{os.getpid()}")
    with contextlib.suppress(OSError):
        file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        try:
            draft.write_bytes(content)
            (os.replace if replace else os.link)(draft, file)
        finally:
            draft.unlink(missing_ok=True)
        total = 0
        # Only graphs that are named as ours are: a digest, and then .onnx or a process number.
        ours = (each for each in file.parent.iterdir() if re.fullmatch(r"[0-9a-f]{32}\.(onnx|\d+)", each.name))
        for each in sorted(ours, key=lambda each: -each.stat().st_mtime):
            if (total := total + each.stat().st_size) > _KEPT_BYTES:
                each.unlink()
