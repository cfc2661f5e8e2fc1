import contextlib
import os

import pytest

from sweep.testing import harness
from tests.device.simulated import CUDA, simulated_gpu

# `make gpu-simulated` sets this.
if os.environ.get("SWEEP_SIMULATED_GPU"):
    harness.DEVICE = CUDA

    @pytest.fixture(autouse=True)
    def _on_the_simulated_gpu(request):
        # Those tests have a pretend CUDA of their own.
        with contextlib.nullcontext() if "capture_fails" in request.node.name else simulated_gpu():
            yield
