"""A network's backward pass, built from OpenVINO's forward operations, so that gradients run as fast as scores do.

OpenVINO has no autograd. So each operation has a rule here, from the gradient g of its output y to that of its input x.
Weights are constants, and shapes are fixed. A network with any other operation gets its gradients from torch.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from sweep.kernels import backward_windows
from sweep.kernels.backward_windows import constant, total, where
from sweep.kernels.openvino_import import ops

Rule = Callable[[Any, Any], Any]  # from a node and g, to the gradient of its first input or a list for all its inputs


def input_gradient(model: Any, of_logits: Any) -> Any:
    """Extends a model of one input and one output. `of_logits` is the gradient of that output."""
    shares: dict[tuple[int, int], list[Any]] = defaultdict(list)
    shares[_key(model.get_result().input_value(0))].append(of_logits)
    for node in reversed(model.get_ordered_ops()):
        kind, found = node.get_type_name(), [shares.get(_key(output)) for output in node.outputs()]
        if kind in ("Parameter", "Constant", "Result") or not any(found):
            continue
        gradients = [total(each) if each else None for each in found]
        for source, gradient in _backward(node, gradients):
            if gradient is not None and not _is_constant(source):
                shares[_key(source)].append(_summed_to(gradient, list(source.shape)))
    return total(shares[_key(model.get_parameters()[0].output(0))])


def _backward(node: Any, gradients: list[Any]) -> Iterator[tuple[Any, Any]]:
    kind, x = node.get_type_name(), node.input_value(0)
    if kind in ("Split", "VariadicSplit"):
        parts = zip(gradients, node.outputs(), strict=True)
        whole = [np.zeros(y.shape, np.float32) if g is None else g for g, y in parts]
        yield x, ops.concat(whole, _values(node, 1).item())
    elif kind == "Minimum" and (inner := node.input_value(1).get_node()).get_type_name() == "Maximum":
        # ReLU6, as ONNX's Clip is read. To look only at its output lets OpenVINO fuse it into the layer before.
        yield inner.input_value(1), _between(node, _values(inner, 0), _values(node, 0), gradients[0])
    elif kind in _RULES:
        found = _RULES[kind](node, gradients[0])
        yield from zip(node.input_values(), found if isinstance(found, list) else [found], strict=False)
    else:
        raise NotImplementedError(f"{kind} has no backward pass")


def _key(output: Any) -> tuple[int, int]:
    return output.get_node().get_instance_id(), output.get_index()


def _is_constant(output: Any) -> bool:
    return output.get_node().get_type_name() == "Constant"


def _values(node: Any, position: int) -> np.ndarray:
    if not _is_constant(given := node.input_value(position)):
        raise NotImplementedError(f"{node.get_type_name()} has no backward pass for a computed argument")
    return given.get_node().data


def _summed_to(g: Any, shape: list[int]) -> Any:
    """Undoes broadcasting in either direction: a sum where the input was repeated, and copies after a reduction."""
    if (own := list(g.shape)) == shape:
        return g
    aligned = [1] * (len(own) - len(shape)) + shape
    if repeated := [axis for axis, side in enumerate(aligned) if side < own[axis]]:
        g = ops.reduce_sum(g, np.array(repeated), keep_dims=True)
    return _reshaped(g, shape) if math.prod(g.shape) == math.prod(shape) else ops.broadcast(g, np.array(shape))


def _reshaped(g: Any, shape: list[int]) -> Any:
    return g if list(g.shape) == shape else ops.reshape(g, np.array(shape, dtype=np.int64), special_zero=False)


def _linear(x: Any, slope: float, offset: float) -> Any:
    return ops.add(ops.multiply(x, np.float32(slope)), np.float32(offset))


def _between(x: Any, low: Any, high: Any, g: Any) -> Any:
    return where(ops.greater(x, np.float32(low)), where(ops.less(x, np.float32(high)), g))


def _elementwise(rule: Callable[[Any, Any, Any], Any]) -> Rule:
    return lambda node, g: rule(node.input_value(0), node.output(0), g)


def _hard_swish(x: Any, y: Any, g: Any) -> Any:
    slope = ops.select(ops.less(x, np.float32(3)), _linear(x, 1 / 3, 0.5), np.float32(1))
    return where(ops.greater(x, np.float32(-3)), ops.multiply(g, slope))


def _bell(x: Any, spread: float, height: float) -> Any:
    return ops.multiply(ops.exp(ops.multiply(ops.multiply(x, x), np.float32(-spread))), np.float32(height))


def _gelu(node: Any, g: Any) -> Any:
    if node.get_attributes().get("approximation_mode", "erf").lower() != "erf":
        raise NotImplementedError("the approximate GELU has no backward pass")
    x = node.input_value(0)
    below = _linear(ops.erf(ops.multiply(x, np.float32(0.5**0.5))), 0.5, 0.5)
    return ops.multiply(g, ops.add(below, ops.multiply(x, _bell(x, 0.5, (2 * math.pi) ** -0.5))))


def _multiply(node: Any, g: Any) -> list[Any]:
    first, second = node.input_values()
    return [ops.multiply(g, second), ops.multiply(g, first)]


def _divide(node: Any, g: Any) -> list[Any]:
    share = ops.divide(g, node.input_value(1))
    return [share, ops.negative(ops.multiply(share, node))]


def _power(node: Any, g: Any) -> Any:
    exponent = _values(node, 1)
    return ops.multiply(ops.multiply(g, exponent), ops.power(node.input_value(0), exponent - np.float32(1)))


def _matrix_product(node: Any, g: Any) -> list[Any]:
    (a, b), known = node.input_values(), node.get_attributes()
    turns_a, turns_b = known["transpose_a"], known["transpose_b"]
    if _is_constant(b) and not turns_a and len(set(list(b.shape)[-2:])) == 1:
        # A copy, since OpenVINO 2026.5 confuses a square matrix with its transpose when they share their memory.
        return [ops.matmul(g, constant(_values(node, 1).swapaxes(-1, -2)), False, turns_b)]
    return [
        ops.matmul(b, g, turns_b, True) if turns_a else ops.matmul(g, b, False, not turns_b),
        ops.matmul(g, a, True, turns_a) if turns_b else ops.matmul(a, g, not turns_a, False),
    ]


def _batch_norm(node: Any, g: Any) -> Any:
    scale = _values(node, 1) / np.sqrt(_values(node, 4) + np.float32(node.get_attributes()["epsilon"]))
    return ops.multiply(g, scale.reshape(1, -1, *[1] * (len(g.shape) - 2)))


def _layer_norm(node: Any, g: Any) -> Any:
    x, axes, known = node.input_value(0), _values(node, 1), node.get_attributes()
    if not known["normalize_variance"] or known["eps_mode"].lower() != "inside_sqrt":
        raise NotImplementedError("this form of normalisation has no backward pass")

    def mean(values: Any) -> Any:
        return ops.reduce_mean(values, axes, keep_dims=True)

    centred = ops.subtract(x, mean(x))
    deviation = ops.sqrt(ops.add(mean(ops.multiply(centred, centred)), np.float32(known["eps"])))
    return ops.divide(
        ops.subtract(ops.subtract(g, mean(g)), ops.multiply(node, mean(ops.multiply(g, node)))), deviation
    )


def _softmax(node: Any, g: Any) -> Any:
    axis = np.array([node.get_attributes()["axis"]])
    return ops.multiply(node, ops.subtract(g, ops.reduce_sum(ops.multiply(g, node), axis, keep_dims=True)))


def _reduction(node: Any, g: Any) -> Any:
    shape = np.array(node.input_value(0).shape)
    count, shape[_values(node, 1)] = shape[_values(node, 1)].prod(), 1
    g = ops.multiply(g, np.float32(1 / count)) if node.get_type_name() == "ReduceMean" else g
    return _reshaped(g, shape.tolist())


def _concatenation(node: Any, g: Any) -> list[Any]:
    axis = node.get_attributes()["axis"] % len(g.shape)
    return ops.variadic_split(g, axis, np.array([each.shape[axis] for each in node.input_values()])).outputs()


def _spread(g: Any, axis: int, chosen: range, side: int) -> Any:
    """Puts g at the chosen places along an axis of that length, with zeros between them."""
    shape = list(g.shape)
    if chosen.step < 0:
        raise NotImplementedError("a reversed slice has no backward pass")
    if chosen.step > 1:
        g = ops.unsqueeze(g, axis + 1)
        g = ops.concat([g, *[constant(np.zeros(g.shape, np.float32))] * (chosen.step - 1)], axis + 1)
        shape[axis] *= chosen.step
        g = _reshaped(g, shape)
    own = (np.arange(len(shape)) == axis).astype(np.int64)
    if (after := side - chosen.start - shape[axis]) or chosen.start:
        g = ops.pad(g, own * chosen.start, own * after, "constant")
    return g


def _slice(node: Any, g: Any) -> Any:
    shape, (starts, stops, steps) = node.input_value(0).shape, (_values(node, at).tolist() for at in (1, 2, 3))
    axes = _values(node, 4).tolist() if node.get_input_size() > 4 else range(len(starts))
    for axis, start, stop, step in zip(axes, starts, stops, steps, strict=True):
        g = _spread(g, axis % len(shape), range(shape[axis])[start:stop:step], shape[axis])
    return g


def _gather(node: Any, g: Any) -> Any:
    shape = list(node.input_value(0).shape)
    axis = _values(node, 2).item() % len(shape)
    if _values(node, 1).size > 1:
        raise NotImplementedError("a choice of several indices has no backward pass")
    place, side, shape[axis] = _values(node, 1).item() % shape[axis], shape[axis], 1
    return _spread(_reshaped(g, shape), axis, range(place, place + 1), side)


def _pad(node: Any, g: Any) -> Any:
    if node.get_attributes()["pad_mode"].lower() != "constant":
        raise NotImplementedError("mirrored padding has no backward pass")
    before, after = _values(node, 1), _values(node, 2)
    if min(*before, *after) < 0:
        return ops.pad(g, -before, -after, "constant")
    return ops.slice(g, before, np.array(g.shape) - after, np.ones_like(before))


_RULES: dict[str, Rule] = {
    "Convolution": backward_windows.convolution,
    "GroupConvolution": backward_windows.convolution,
    "MaxPool": backward_windows.max_pool,
    "AvgPool": backward_windows.average_pool,
    "Interpolate": backward_windows.resizing,
    "MatMul": _matrix_product,
    "BatchNormInference": _batch_norm,
    "MVN": _layer_norm,
    "Softmax": _softmax,
    "ReduceMean": _reduction,
    "ReduceSum": _reduction,
    "Add": lambda node, g: [g, g],
    "Subtract": lambda node, g: [g, ops.negative(g)],
    "Multiply": _multiply,
    "Divide": _divide,
    "Power": _power,
    "Sqrt": _elementwise(lambda x, y, g: ops.divide(g, ops.add(y, y))),
    "Relu": _elementwise(lambda x, y, g: where(ops.greater(y, np.float32(0)), g)),
    "Clamp": lambda node, g: _between(node, node.get_attributes()["min"], node.get_attributes()["max"], g),
    "PRelu": lambda node, g: ops.select(
        ops.greater(node.input_value(0), np.float32(0)), g, ops.multiply(g, np.float32(_values(node, 1).item()))
    ),
    "HSwish": _elementwise(_hard_swish),
    "HardSigmoid": lambda node, g: _between(node, 0, 1, ops.multiply(g, _values(node, 1))),
    "Sigmoid": _elementwise(lambda x, y, g: ops.multiply(ops.multiply(g, y), _linear(y, -1, 1))),
    "Tanh": _elementwise(lambda x, y, g: ops.multiply(g, _linear(ops.multiply(y, y), -1, 1))),
    "Erf": _elementwise(lambda x, y, g: ops.multiply(g, _bell(x, 1, 2 / math.sqrt(math.pi)))),
    "Gelu": _gelu,
    "Concat": _concatenation,
    "Slice": _slice,
    "Gather": _gather,
    "Pad": _pad,
    "Transpose": lambda node, g: ops.transpose(g, np.argsort(_values(node, 1))),
    "Identity": lambda node, g: g,
} | dict.fromkeys(("Reshape", "Squeeze", "Unsqueeze"), lambda node, g: _reshaped(g, list(node.input_value(0).shape)))
