"""Devices and libraries that fail. No GPU fails on request, so the faults are fakes that follow torch's source."""

import contextlib
import gc
import logging
import os
import pickle
import subprocess
import sys
import weakref

import numpy as np
import pytest
import torch

from sweep.defenses.base import NoDefense
from sweep.engine import worker as workers
from sweep.engine.messages import JudgeTask, Lane, Order
from sweep.kernels import devices, triton_fallback
from sweep.kernels.cuda_graphs import GraphedForward
from sweep.kernels.errors import CannotRun
from sweep.kernels.memory import is_out_of_memory
from sweep.kernels.sign_step import sign_step
from sweep.models.classifier import Classifier
from tests import nets


@pytest.mark.parametrize(
    "message",
    [
        "CUDA error: out of memory",
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "cuDNN error: CUDNN_STATUS_ALLOC_FAILED",
        "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
        "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_HOST_ALLOCATION_FAILED",
        "FIND was unable to find an engine to execute this computation after trying 0 plans.",
        "GET was unable to find an engine to execute this computation",
        "Unable to find a valid cuDNN algorithm to run convolution",
        "cuFFT error: CUFFT_ALLOC_FAILED",
        "cusolver error: CUSOLVER_STATUS_ALLOC_FAILED",
        "CUDA driver error: CUDA_ERROR_OUT_OF_MEMORY",
        "std::bad_alloc",
    ],
)
def test_a_lack_of_memory_is_recognised_even_as_a_cause(message):
    wrapped = ValueError("in the model")
    wrapped.__cause__ = RuntimeError(message)
    assert is_out_of_memory(wrapped) and is_out_of_memory(wrapped.__cause__)


def test_a_real_lack_of_memory_is_recognised_and_other_errors_are_not():
    with pytest.raises(RuntimeError) as refusal:
        torch.empty(2**60, dtype=torch.uint8)
    assert is_out_of_memory(refusal.value)
    others = "an illegal memory access was encountered", "CUBLAS_STATUS_EXECUTION_FAILED", "misaligned address"
    assert not any(is_out_of_memory(RuntimeError(f"CUDA error: {each}")) for each in others)


def judged(worker, monkeypatch, judge, model="toy"):
    monkeypatch.setattr(workers, "judge", judge)
    task = JudgeTask("cell", np.zeros((3, 12, 12), np.uint8), (NoDefense(),))
    return worker.work(
        Order(Lane(model), 1, [task], models={model: pickle.dumps(Classifier(nets.convnet(), [0], [1]))})
    )


def raising(error):
    def fail(*_, **__):
        raise error

    return fail


def test_a_worker_lives_through_an_error_unless_its_device_has_stopped(monkeypatch):
    worker, error = workers.Worker("cpu"), RuntimeError("CUDA error: an illegal memory access\nadvice")
    assert judged(worker, monkeypatch, raising(error)).dropped == ["cell"]
    monkeypatch.setattr(torch, "arange", raising(torch.OutOfMemoryError("full, but working")))
    assert judged(worker, monkeypatch, raising(error)).dropped == ["cell"]
    monkeypatch.setattr(torch, "arange", raising(error))
    with pytest.raises(workers.DeviceLost, match=r"stopped working: RuntimeError: CUDA error: .* access$"):
        judged(worker, monkeypatch, raising(error))


def test_a_lane_that_cannot_run_gives_its_message_bare(monkeypatch):
    reply = judged(workers.Worker("cpu"), monkeypatch, raising(CannotRun("it has no gradients")))
    assert (reply.cannot_run, reply.error, reply.dropped) == (True, "it has no gradients", ["cell"])


def test_a_traced_model_that_is_unloaded_for_memory_is_freed_at_once(monkeypatch):
    worker, traced = workers.Worker("cpu"), []

    def trace(runner, *_):
        runner.traced = torch.fx.symbolic_trace(torch.nn.Linear(2, 2))
        traced.append(weakref.ref(runner.traced.weight))
        raise ValueError

    def run_out(*_):
        raise RuntimeError("CUBLAS_STATUS_ALLOC_FAILED")

    gc.disable()
    try:
        judged(worker, monkeypatch, trace, "idle")
        assert traced[0]() is not None
        assert judged(worker, monkeypatch, run_out).released == ["cell"] and traced[0]() is None
    finally:
        gc.enable()


def test_a_warning_becomes_one_line_of_one_note(monkeypatch, caplog):
    def warn(*_):
        logging.getLogger("sweep.kernels").warning("slower\nbecause", exc_info=ValueError("why"))
        logging.getLogger("sweep.kernels").info("chatter")
        raise ValueError

    caplog.set_level(logging.INFO)
    assert judged(workers.Worker("cpu"), monkeypatch, warn).notes == ["slower"] and not caplog.records


class FakeCuda:
    """Stands for the calls under the real `torch.cuda.graph`. Captures of `failing` sizes fail at `stage`."""

    def __init__(self, patch, stage, failing):
        cuda, self.replays, self.size = self, 0, None

        class Stream:
            def wait_stream(self, other):
                pass

        class Switch:
            def __init__(self, stream):
                self.stream = stream

            def __enter__(self):
                self.before, cuda.current = cuda.current, self.stream

            def __exit__(self, *_):
                cuda.current = self.before

        class Graph:
            def capture_begin(self, *_, **__):
                cuda.reach("begin")
                cuda.capturing = self

            def capture_end(self):
                cuda.capturing = None
                cuda.reach("end")

            def replay(self):
                cuda.replays += 1
                self.logits.copy_(self.images * 2)

        self.current, self.capturing, self.stage, self.failing = Stream(), None, stage, failing
        fakes = {"Stream": Stream, "stream": Switch, "CUDAGraph": Graph, "current_stream": lambda: cuda.current}
        for name, fake in (fakes | {"graph_pool_handle": lambda: (0, 1), "synchronize": lambda: None}).items():
            patch.setattr(torch.cuda, name, fake)
        patch.setattr(torch._C, "_host_emptyCache", lambda: None, raising=False)
        with contextlib.suppress(ImportError):
            patch.setattr("torch.cuda._graph_annotations.maybe_stamp_capture_root", lambda _: None, raising=False)

    def reach(self, stage):
        if stage == self.stage and self.size in self.failing:
            raise RuntimeError("CUDA error: operation failed due to a previous error during capture\nadvice")

    def network(self, images):
        self.size, logits = len(images), images * 2
        if self.capturing:
            self.reach("pass")
            self.capturing.images, self.capturing.logits = images, logits
        return logits


@pytest.mark.parametrize("stage", ["begin", "pass", "end"])
def test_a_size_whose_capture_fails_runs_eagerly_on_the_callers_stream(stage, monkeypatch, caplog):
    cuda = FakeCuda(monkeypatch, stage, failing={6, 8})
    forward, stream = GraphedForward(cuda.network), cuda.current
    for count in (2, 5, 6, 8, 2, 3):
        images = torch.rand(count, 1, 2, 2)
        assert forward(images).equal(images * 2) and cuda.current is stream
    assert cuda.replays == 3 and len(caplog.messages) == 1 and "\n" not in caplog.messages[0]


class OnGpu(torch.Tensor):
    is_cuda = True


@pytest.mark.parametrize("lack", ["Triton", "a compiler", "Python.h"])
def test_a_kernel_falls_back_to_torch_with_one_line(lack, monkeypatch, caplog, capfd, tmp_path):
    """The errors come from Triton's own build step."""
    build = pytest.importorskip("triton.runtime.build")
    from sweep.kernels import sign_step_triton

    monkeypatch.setattr(triton_fallback, "_works", {})
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    source = "#include <no_such_Python.h>"
    monkeypatch.setattr(sign_step_triton, "sign_step_triton", lambda *_: build.compile_module_from_src(source, "x"))
    if lack == "Triton":
        monkeypatch.setitem(sys.modules, sign_step_triton.__name__, None)
    elif lack == "a compiler":
        monkeypatch.setenv("PATH", "")
        monkeypatch.delenv("CC", raising=False)
    levels, one = torch.full((1, 1, 1, 2), 9.0), torch.ones(1)
    for _ in range(2):
        stepped = sign_step(levels.as_subclass(OnGpu), torch.tensor([[[[-3.0, 2]]]]), levels.byte(), one, one)
        assert stepped.flatten().tolist() == [8, 10]
    assert len(caplog.messages) == 1 and "Triton is not used" in caplog.text and not capfd.readouterr().err


def test_only_the_gpus_that_compute_are_counted(tmp_path, monkeypatch):
    (tmp_path / "torch.py").write_text("""
import numpy, types
cuda = types.SimpleNamespace(device_count=lambda: 4)
device = lambda kind, number: number
def arange(count, device):
    if device == 0:
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device")
    return numpy.arange(count) * (device != 2)
""")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    assert devices.working_gpus_for_others() == [1, 3]


@pytest.mark.skipif(not os.path.exists("/proc/self/schedstat"), reason="needs Linux's counters")  # noqa: PTH110
def test_on_a_busy_machine_torchs_threads_sleep_as_they_wait():
    """A thread that spins through its waits makes almost no voluntary switch; one that sleeps makes one a wait."""
    script = """
import os, resource, subprocess, sys, time
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
import torch
from sweep.kernels.spinning import no_spinning_when_busy

def sleeps_a_wait():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw
    for _ in range(50):
        values.add_(1)
        until = time.perf_counter() + 1e-4
        while time.perf_counter() < until:
            pass
    return (resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw - before) / 50

torch.set_num_threads(2)
values, deadline = torch.zeros(2**17), time.monotonic() + 20
hogs = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(2)]
try:
    with no_spinning_when_busy():
        while not all(sleeps_a_wait() > 0.8 for _ in range(5)):
            assert time.monotonic() < deadline
        assert torch.get_num_threads() == 2
finally:
    for hog in hogs:
        hog.kill()
"""
    if len(os.sched_getaffinity(0)) < 2:
        pytest.skip("needs two CPUs")
    subprocess.run([sys.executable, "-c", script], check=True, timeout=100)
