import os

import pytest

from sweep.testing import harness
from tests.device.simulated import CUDA, simulated_gpu

# `make gpu-simulated` sets this.
if os.environ.get("SWEEP_SIMULATED_GPU"):
    harness.DEVICE = CUDA

    @pytest.fixture(autouse=True)
    def _on_the_simulated_gpu():
        with simulated_gpu():
            yield
