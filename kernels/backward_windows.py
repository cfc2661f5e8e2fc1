"""The backward passes of convolution, pooling and resizing, as OpenVINO operations. See `backward_graph.py`.

Each takes a node and the gradient g of its output, and gives the gradient of its first input.
"""

import itertools
import math
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from sweep.kernels.openvino_import import openvino, ops

_NARROW = 4  # channels. Kernels fill their vectors with channels, so they waste most of each on an image's few.


def convolution(node: Any, g: Any) -> Any:
    """With fixed weights and a stride of 1, the backward pass is a convolution too, which has the fastest kernels."""
    known, (_, channels, *extent) = _geometry(node), node.input_value(0).shape
    strides, before, after, dilations = (known[name] for name in ("strides", "pads_begin", "pads_end", "dilations"))
    kernel, is_grouped = node.input_value(1).get_node().data, node.get_type_name() == "GroupConvolution"
    reach = (np.array(kernel.shape[-2:]) - 1) * dilations
    if strides == [1, 1]:
        forward = ops.group_convolution if is_grouped else ops.convolution
        first, last = np.maximum(reach - before, 0), np.maximum(reach - after, 0)
        whole = forward(g, constant(_turned(kernel)), strides, [*first], [*last], dilations)
        return _cropped(whole, (first - reach + before).tolist(), extent)
    is_small = channels <= _NARROW or max(kernel.shape[-2:]) <= strides[0]
    if (is_small or is_grouped) and dilations == [1, 1]:
        return _cropped(_by_phases(g, kernel, _stride(known)), before, extent)
    backward = ops.group_convolution_backprop_data if is_grouped else ops.convolution_backprop_data
    covered = (np.array(g.shape)[2:] - 1) * strides + reach + 1 - before
    surplus, lacking = (np.maximum(sign * (covered - extent), 0).tolist() for sign in (1, -1))
    return backward(
        g, constant(kernel), strides, dilations=dilations, pads_begin=before, pads_end=surplus, output_padding=lacking
    )


def max_pool(node: Any, g: Any) -> Any:
    """Gives each window's gradient to its first largest value, as torch does. OpenVINO's own indices are slow."""
    known, x, y = _geometry(node), node.input_value(0), node.output(0)
    (height, width), stride, before = known["kernel"], _stride(known), known["pads_begin"]
    if known.get("dilations", [1, 1]) != [1, 1]:
        raise NotImplementedError("dilated pooling has no backward pass")
    (*_, rows, columns), reach = y.shape, [(height - 1) // stride, (width - 1) // stride]
    extent = [(rows + reach[0]) * stride, (columns + reach[1]) * stride]
    padded = _cropped(x, [-each for each in before], extent, fill=-1e30)
    # A phase is the values that are a whole number of strides apart. Each place in the window lies in one phase.
    phases = ops.split(ops.space_to_depth(padded, "blocks_first", stride), 1, stride**2).outputs()
    shares: list[list[Any]] = [[] for _ in phases]
    for down, across in itertools.product(range(height), range(width)):
        phase, shift = down % stride * stride + across % stride, [down // stride, across // stride]
        own = where(ops.greater_equal(_cropped(phases[phase], shift, [rows, columns]), y), g)
        g = ops.subtract(g, own)
        shares[phase].append(_cropped(own, [-each for each in shift], list(phases[phase].shape)[2:]))
    totals = [total(own) if own else ops.multiply(phase, np.float32(0)) for own, phase in zip(shares, phases)]  # noqa: B905
    return _cropped(ops.depth_to_space(ops.concat(totals, 1), "blocks_first", stride), before, list(x.shape)[2:])


def average_pool(node: Any, g: Any) -> Any:
    known, (_, channels, *extent) = _geometry(node), node.input_value(0).shape
    kernel, before = known["kernel"], known["pads_begin"]
    if known["exclude-pad"] and any(before + known["pads_end"]):
        raise NotImplementedError("pooling that leaves its padding out has no backward pass")
    if ((np.array(g.shape)[2:] - 1) * known["strides"] + kernel > np.add(extent, before) + known["pads_end"]).any():
        raise NotImplementedError("pooling with a partial last window has no backward pass")
    if kernel == known["strides"] == [kernel[0]] * 2:
        copies = ops.concat([ops.multiply(g, np.float32(1 / math.prod(kernel)))] * math.prod(kernel), 1)
        return _cropped(ops.depth_to_space(copies, "blocks_first", kernel[0]), before, extent)
    weights = np.full((channels, 1, 1, *kernel), 1 / math.prod(kernel), dtype=np.float32)
    return _cropped(ops.group_convolution_backprop_data(g, weights, known["strides"]), before, extent)


def resizing(node: Any, g: Any) -> Any:
    """Resizing multiplies by a matrix on each side, which is what torch makes of an identity matrix."""
    known = _geometry(node)
    mode = {"linear_onnx": "linear", "nearest": "nearest"}.get(known["mode"].lower())
    if mode is None:
        raise NotImplementedError(f"{known['mode']} resizing has no backward pass")
    if known["shape_calculation_mode"].lower() == "scales":
        scales, sides = node.input_value(1).get_node().data[-2:], list(node.input_value(0).shape)[2:]
        if not np.allclose(scales * sides, list(g.shape)[2:]):
            raise NotImplementedError("resizing by a scale that gives no whole size has no backward pass")
    corners = True if known["coordinate_transformation_mode"].lower() == "align_corners" else None
    down, across = (
        functional.interpolate(torch.eye(before)[None], after, mode=mode, align_corners=corners)[0].numpy()
        for before, after in zip(list(node.input_value(0).shape)[2:], list(g.shape)[2:], strict=True)
    )
    return ops.matmul(constant(down), ops.matmul(g, constant(across.T), False, False), False, False)


def constant(array: np.ndarray) -> Any:
    """Copies weights into a graph. Given the array itself, an operation would read it value by value."""
    return openvino.op.Constant(np.ascontiguousarray(array))


def where(condition: Any, g: Any) -> Any:
    """Gives g where the condition holds, and 0 elsewhere."""
    return ops.select(condition, g, np.float32(0))


def total(terms: list[Any]) -> Any:
    return terms[0] if len(terms) == 1 else ops.add(total(terms[:-1]), terms[-1])


def _by_phases(g: Any, kernel: np.ndarray, stride: int) -> Any:
    """Transposes a strided convolution as convolutions of stride 1, one for each phase of its input."""
    *rest, height, width = kernel.shape
    filled = np.pad(kernel, [(0, 0)] * len(rest) + [(0, -height % stride), (0, -width % stride)])
    kernels = [_turned(filled[..., y::stride, x::stride]) for y, x in itertools.product(range(stride), repeat=2)]
    reach = [side - 1 for side in kernels[0].shape[-2:]]
    geometry = [1, 1], reach, reach, [1, 1]
    if kernel.ndim == 5:
        phases = ops.concat([ops.group_convolution(g, constant(each), *geometry) for each in kernels], 1)
    elif height == width == 1:  # The other phases are all zero.
        first = ops.convolution(g, constant(kernels[0]), *geometry)
        phases = ops.pad(first, [0] * 4, [0, (stride**2 - 1) * first.shape[1], 0, 0], "constant")
    else:
        phases = ops.convolution(g, constant(np.concatenate(kernels)), *geometry)
    return ops.depth_to_space(phases, "blocks_first", stride)


def _turned(kernel: np.ndarray) -> np.ndarray:
    return np.flip(kernel.swapaxes(-3, -4), (-1, -2))


def _cropped(images: Any, corner: list[int], extent: list[int], fill: float = 0.0) -> Any:
    """Gives the rectangle of that extent from that corner, which may reach outside the images."""
    before, after = [-each for each in corner], (np.add(corner, extent) - list(images.shape)[2:]).tolist()
    if max(before + after) > 0:
        widths = ([0, 0, *(max(each, 0) for each in side)] for side in (before, after))
        images = ops.pad(images, *widths, "constant", np.float32(fill))
    if min(before + after) < 0:
        start = np.maximum(corner, 0)
        images = ops.slice(images, start, start + extent, np.array([1, 1]), np.array([2, 3]))
    return images


def _geometry(node: Any) -> dict[str, Any]:
    if len(node.input_value(0).shape) != 4:
        raise NotImplementedError("only windows of two dimensions have a backward pass")
    return node.get_attributes()


def _stride(known: dict[str, Any]) -> int:
    if len(set(known["strides"])) > 1:
        raise NotImplementedError("a window with two strides has no backward pass")
    return known["strides"][0]
