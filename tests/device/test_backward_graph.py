"""OpenVINO's gradients, which come from our own backward pass, against torch's autograd."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

from sweep.kernels.backends import Backend
from sweep.testing.harness import DEVICE

pytestmark = pytest.mark.skipif(DEVICE.type != "cpu", reason="OpenVINO runs only on the CPU")
pytest.importorskip("sweep.kernels.openvino_import", exc_type=ImportError)
from sweep.kernels.openvino_backend import OpenVinoNetwork, exported  # noqa: E402


class Applied(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, images):
        return self.function(images)


def compiled(network, images):
    graph = exported(network.eval().requires_grad_(False), images[:2])
    return Backend("openvino", "float32", OpenVinoNetwork(lambda: graph, "float32", 1))


def assert_torchs_gradient(network, images):
    network = nn.Sequential(network, nn.Flatten())
    weights = torch.rand(len(images), network(images).shape[1], generator=torch.Generator().manual_seed(0))

    def objective(logits, rows):
        return (logits.sin() * weights[rows]).sum(dim=1)

    ours, expected = compiled(network, images), Backend("torch", "float32", network)
    for found, wanted in zip(*(each.differentiate(images, objective) for each in (ours, expected)), strict=True):
        torch.testing.assert_close(found, wanted, atol=2e-4 * wanted.abs().max().item() + 1e-7, rtol=0)


@settings(max_examples=40)
@given(
    *[st.integers(1, 3)] * 3, st.integers(1, 2), st.integers(0, 3), st.sampled_from([(3, 1), (6, 1), (6, 2), (6, 6)])
)
def test_a_convolution(height, width, stride, dilation, padding, channels):
    torch.manual_seed(0)
    layer = nn.Conv2d(channels[0], 12, (height, width), stride, padding, dilation, groups=channels[1])
    assert_torchs_gradient(layer, torch.rand(2, channels[0], 9, 10))


@settings(max_examples=15)
@given(st.integers(2, 3), st.integers(1, 3), st.integers(0, 1), st.booleans(), st.booleans())
def test_pooling_with_ties(side, stride, padding, rounds_up, is_max):
    torch.manual_seed(0)
    layer = nn.MaxPool2d(side, stride, padding, ceil_mode=rounds_up) if is_max else nn.AvgPool2d(side, stride, padding)
    assert_torchs_gradient(layer, torch.randint(-1, 2, (2, 3, 8, 11)).float())


LAYERS = {
    "activations": lambda: nn.Sequential(nn.Conv2d(3, 4, 1), nn.SiLU(), nn.GELU(), nn.LeakyReLU(), nn.Tanh()),
    "clamps": lambda: Applied(lambda x: functional.relu6(x * 20 - 8) + functional.hardswish(x * 9 - 4)),
    "gate": lambda: Applied(lambda x: x * functional.hardsigmoid(x.mean((2, 3), keepdim=True) * 5) / (x + 1)),
    "shortcut": lambda: Applied(lambda x: functional.pad(x[:, :, ::2, 1::3], (0, 0, 0, 0, 2, 1))),
    "joins": lambda: nn.Sequential(Applied(lambda x: torch.cat([x.chunk(3, 1)[2], x * x], 1)), nn.BatchNorm2d(4)),
    "resizing": lambda: nn.Sequential(nn.Upsample((11, 6), mode="bilinear"), nn.Upsample(scale_factor=2)),
    # Its square matrices are what OpenVINO confused with their transposes.
    "attention": lambda: nn.Sequential(nn.Flatten(1, 2), nn.Linear(8, 8), nn.LayerNorm(8), Applied(attend)),
}


def attend(tokens):
    return ((tokens @ tokens.transpose(1, 2)).softmax(dim=-1) @ tokens)[:, 0]


@pytest.mark.parametrize("name", LAYERS)
def test_other_layers_in_a_batch_that_is_cut_and_padded(name):
    torch.manual_seed(0)
    assert_torchs_gradient(LAYERS[name]().eval(), torch.rand(7, 3, 8, 8))


def test_an_unknown_operation_is_refused_and_an_objectives_error_is_its_own():
    images = torch.rand(2, 3, 4, 4)
    with pytest.raises(NotImplementedError, match="Cos"):
        compiled(Applied(lambda x: x.cos().flatten(1)), images).differentiate(images, lambda logits, _: logits[:, 0])
    with pytest.raises(ZeroDivisionError):
        compiled(nn.Flatten(), images).differentiate(images, lambda *_: 1 / 0)
