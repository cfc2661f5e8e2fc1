"""A pretend GPU, on which the code takes its CUDA branches and meets CUDA's rules. It computes on the CPU.

It refuses mixed devices, `.numpy()` and synchronising inside a graph's capture, and it counts launches and
synchronisations. Triton's kernels run in their torch forms, so a real GPU makes fewer launches.
"""

import contextlib
import functools
from collections import Counter
from types import SimpleNamespace
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode

from sweep.kernels import triton_fallback
from sweep.kernels.hazards import tensors_in

CUDA = torch.device("cuda")
READS = {"item", "tolist", "__bool__", "__int__", "__float__", "__index__", "equal", "allclose", "nonzero", "unique"}
TAKE_HOST_TENSORS = {"__getitem__", "__setitem__", "copy_", "__set__", "_has_compatible_shallow_copy_type", "type_as"}


def is_on_device(tensor):
    return not tensor.is_sparse and getattr(tensor.untyped_storage(), "is_on_device", False)


def placed(result):
    for tensor in tensors_in(result):
        tensor.untyped_storage().is_on_device = True
    return result


def device_in(value):
    if isinstance(value, torch.device) or (isinstance(value, str) and value.startswith(("cpu", "cuda"))):
        return torch.device(value).type
    return None


class SimulatedGpu(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.counts, self.capture = Counter(), None

    def synchronise(self, name):
        if self.capture is not None:
            raise RuntimeError(f"{name}: operation not permitted when stream is capturing")
        self.counts["synchronisations"] += 1

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(func, "__name__", "")
        given = list(tensors_in([args, [*kwargs.values()]]))
        own = [each for each in given if is_on_device(each)]
        if name == "__get__" and own:
            facts = {"device": CUDA, "is_cuda": True, "is_cpu": False}
            if (attribute := getattr(func.__self__, "__name__", "")) in facts:
                return facts[attribute]
        if name in ("to", "cpu", "cuda"):
            return self.move(name, *args, **kwargs)
        if name == "numpy" and kwargs.get("force"):
            return self.move("cpu", args[0]).detach().numpy()
        wanted = device_in(kwargs.get("device"))
        if wanted == "cuda" and name != "device":
            kwargs["device"] = "cpu"
        elif not own or wanted == "cpu":
            return func(*args, **kwargs)
        self.check(name, args, given, own)
        result = func(*args, **kwargs)
        made = [each for each in tensors_in(result) if not is_on_device(each)]
        if name == "as_tensor" and given and not own:
            result = result.clone()
        if made or name == "__setitem__" or (name.endswith("_") and not name.endswith("__")) or name[:3] == "__i":
            self.counts["launches"] += 1
            if self.capture is not None:
                self.capture.append((functools.partial(func, *args, **kwargs), made and result))
        return placed(result)

    def check(self, name, args, given, own):
        if name in ("numpy", "__array__"):
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        on_host = [each for each in given if not is_on_device(each) and each.ndim]
        if on_host and own and (name not in TAKE_HOST_TENSORS or (name.endswith("item__") and args[0] is on_host[0])):
            raise RuntimeError(f"{name}: expected all tensors to be on the same device, but found cuda:0 and cpu")
        is_masked = name.endswith("item__") and any(each.dtype is torch.bool for each in tensors_in(args[1]))
        # A copy from the host's ordinary memory waits too.
        if name in READS or is_masked or name in ("tensor", "new_tensor") or (on_host and name != "__set__"):
            self.synchronise(name)

    def move(self, name, tensor, *args, **kwargs):
        is_copy, is_async = kwargs.pop("copy", False), kwargs.pop("non_blocking", False)
        target, dtype = name if name != "to" else None, None
        for value in (*args, *kwargs.values()):
            if isinstance(value, torch.Tensor):
                target, dtype = "cuda" if is_on_device(value) else "cpu", value.dtype
            target, dtype = device_in(value) or target, value if isinstance(value, torch.dtype) else dtype
            is_async |= value is True
        source = "cuda" if is_on_device(tensor) else "cpu"
        is_moved = (target or source) != source
        if is_moved and not (is_async and target == "cuda"):
            self.synchronise(name)
        layout = {"memory_format": kwargs.get("memory_format", torch.preserve_format)}
        convert = functools.partial(tensor.to, dtype or tensor.dtype, copy=is_copy or is_moved, **layout)
        result = convert()
        if result is tensor or (target or source) != "cuda":
            return result
        self.counts["launches"] += 1
        if self.capture is not None:
            self.capture.append((convert, result))
        return placed(result)

    @contextlib.contextmanager
    def capturing(self, graph, **_):
        self.capture = graph.steps
        try:
            yield
        finally:
            self.capture = None

    def graph(self):
        def replay():
            self.counts["launches"] += 1
            with torch._C.DisableTorchFunction(), torch.autocast("cpu", enabled=False):
                for call, results in steps:
                    for result, fresh in zip(tensors_in(results), tensors_in(call()), strict=False):
                        result.copy_(fresh)

        return SimpleNamespace(steps=(steps := []), replay=replay)

    def graphed_callable(self, function, sample, *_, **__):
        with self.capturing(SimpleNamespace(steps=[])):
            function(*sample)

        def replay(images):
            assert images.shape == sample[0].shape
            before = self.counts["launches"]
            logits = function(images)
            self.counts["launches"] = before + 1
            return logits

        return replay


@contextlib.contextmanager
def simulated_gpu():
    """Gives the counts, which go on rising inside."""
    gpu, stream = SimulatedGpu(), SimpleNamespace(wait_stream=lambda _: None)
    pretended = {
        "get_device_name": lambda *_: "simulated",
        "get_device_properties": lambda _: SimpleNamespace(total_memory=2**33),
        "memory_reserved": lambda: 0,
        "is_bf16_supported": lambda *_, **__: False,
        "synchronize": lambda: gpu.synchronise("synchronize"),
        "Stream": lambda: stream,
        "current_stream": lambda: stream,
        "stream": contextlib.nullcontext,
        "graph_pool_handle": object,
        "CUDAGraph": gpu.graph,
        "graph": gpu.capturing,
        "make_graphed_callables": gpu.graphed_callable,
    }
    with (
        mock.patch.multiple(torch.cuda, **pretended),
        mock.patch.dict(triton_fallback._works, simulated=False),
        gpu,
    ):
        yield gpu.counts
