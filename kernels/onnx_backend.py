"""Scores on the CPU through ONNX Runtime."""

import contextlib
import io
import os
import re
import warnings
from collections.abc import Callable
from pathlib import Path

import torch
from torch import nn

# ONNX Runtime sends telemetry unless this is set before it is imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnxruntime

_FATAL_ONLY = 4
_KEPT_BYTES = 2 * 2**30


def onnx_forward(
    network: nn.Module, example: torch.Tensor, kept: Path | None = None
) -> Callable[[torch.Tensor], torch.Tensor]:
    """Raises where the network cannot be exported. `kept` is a file that is named after the network's content."""
    try:
        session = _session(kept.read_bytes() if kept else b"")
    except Exception:  # There is none, or it is damaged.
        session = _session(graph := _export(network, example))
        if kept:
            _keep(graph, kept)

    def forward(images: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(session.run(None, {"images": images.numpy()})[0])

    return forward


def _export(network: nn.Module, example: torch.Tensor) -> bytes:
    graph = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        # The TorchScript exporter takes seconds where the default one takes tens of them.
        torch.onnx.export(
            network,
            (example,),
            graph,  # type: ignore[arg-type]
            input_names=["images"],
            output_names=["logits"],
            dynamic_axes={"images": {0: "batch"}, "logits": {0: "batch"}},
            dynamo=False,
        )
    return graph.getvalue()


def _keep(graph: bytes, file: Path) -> None:
    """The oldest graphs make room. A folder that cannot be written to only costs time."""
    with contextlib.suppress(OSError):
        file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        draft = file.with_suffix(f".{os.getpid()}")
        draft.write_bytes(graph)
        draft.replace(file)
        total = 0
        # Only files that are named as ours are: a digest, and then .onnx or a process number.
        ours = (each for each in file.parent.iterdir() if re.fullmatch(r"[0-9a-f]{32}\.(onnx|\d+)", each.name))
        for each in sorted(ours, key=lambda each: -each.stat().st_mtime):
            if (total := total + each.stat().st_size) > _KEPT_BYTES:
                each.unlink()


def _session(graph: bytes) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = _FATAL_ONLY
    return onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
