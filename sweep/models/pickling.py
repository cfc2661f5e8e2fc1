"""Pickling a model for workers, which may lack its code. No other file uses cloudpickle's private names."""

import copy
import io
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import cloudpickle
from torch import nn

from sweep.errors import InputError, describe
from sweep.models.libraries import loaded_own_modules


def pickle_model(network: nn.Module) -> bytes:
    try:
        with _own_code_by_value():
            return _dumps(network)
    except Exception:  # Code that cannot travel still runs wherever a worker can import it.
        try:
            return _dumps(network)
        except Exception as error:
            raise InputError(f"it cannot be pickled for the workers ({describe(error)})") from error


def copy_of(network: Any) -> Any:
    """Makes a deep copy, in which quantised layers are whole too."""
    layers = filter(is_quantised, network.modules()) if isinstance(network, nn.Module) else ()
    return copy.deepcopy(network, {id(each): _restored(type(each), vars(each)) for each in layers})


def is_quantised(module: object) -> bool:
    return any(kind.__module__.startswith("torch.ao.nn.quantized") for kind in type(module).__mro__)


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, nn.Module) and is_quantised(value):
            # A quantised convolution's own state leaves out what every module needs, and so cannot be loaded.
            return _restored, (type(value), vars(value))
        return super().reducer_override(value)


def _restored(kind: type[nn.Module], attributes: dict[str, Any]) -> nn.Module:
    module = kind.__new__(kind)
    vars(module).update(attributes)
    return module


def _dumps(network: nn.Module) -> bytes:
    _Pickler(file := io.BytesIO()).dump(network)
    return file.getvalue()


@contextmanager
def _own_code_by_value() -> Iterator[None]:
    with ExitStack() as stack:
        # Or loading the pickle in this process would replace the methods of the user's own classes with frozen copies.
        stack.callback(cloudpickle.cloudpickle._DYNAMIC_CLASS_TRACKER_BY_ID.clear)
        already = cloudpickle.list_registry_pickle_by_value()
        for name, module in loaded_own_modules().items():
            if module.__name__ == name and name not in already:
                cloudpickle.register_pickle_by_value(module)
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
        yield
