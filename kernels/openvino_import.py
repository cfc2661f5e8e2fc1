"""OpenVINO, imported so that it contacts nobody. Every other file takes it from here."""

import sys

# It sends an event at each import, unless this package is missing.
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]

import openvino  # noqa: E402
from openvino import opset13 as ops  # noqa: E402
from openvino import passes  # noqa: E402

__all__ = ["openvino", "ops", "passes"]
