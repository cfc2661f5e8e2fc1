import pytest
import torch
import torchvision
from torch import nn

from sweep.kernels.backends import Forms
from sweep.kernels.cuda_graphs import padded_size
from sweep.kernels.execution import Runner
from sweep.kernels.folding import folded
from sweep.testing.harness import DEVICE, pictures, runner_for
from tests import nets

SHAPE = (3, 32, 32)


def real_architecture(name):
    torch.manual_seed(0)
    network = getattr(torchvision.models, name)(num_classes=10)
    for _ in range(20):
        network(torch.rand(8, *SHAPE))
    return network.eval()


@pytest.mark.parametrize("name", ["resnet18", "mobilenet_v3_small"])
def test_the_fast_back_ends_are_used_and_agree_with_the_plain_model(name):
    runner = runner_for(real_architecture(name), SHAPE, fast=True)
    images = (torch.from_numpy(pictures(7, SHAPE)) / 255).to(DEVICE)
    # On a GPU, any form may be the fastest.
    assert DEVICE.type == "cuda" or runner.scores.name == runner.gradients.name == "openvino"
    torch.testing.assert_close(runner.scores.forward(images), runner.plain(images), atol=2e-4, rtol=0)
    plain = runner_for(real_architecture(name), SHAPE)
    ours, expected = (each.input_gradient(images, lambda logits, _: logits[:, 3])[1] for each in (runner, plain))
    assert (ours.sign() == expected.sign()).float().mean() > 0.995


@pytest.mark.skipif(DEVICE.type != "cpu", reason="only the CPU promises this")
def test_scores_ignore_the_batch_and_the_thread_count():
    images, threads, logits = torch.from_numpy(pictures(9, SHAPE)) / 255, torch.get_num_threads(), []
    network = real_architecture("resnet18")
    try:
        for count in (1, 2):
            torch.set_num_threads(count)
            forward = runner_for(network, SHAPE, fast=True).scores.forward
            logits += [torch.cat([forward(batch) for batch in images.split(size)]) for size in (1, 4, 9)]
    finally:
        torch.set_num_threads(threads)
    assert all(torch.equal(each, logits[0]) for each in logits)


def test_a_back_end_that_disagrees_is_not_used(caplog, monkeypatch):
    def skewed(forms, name, *rest):
        form = build(forms, name, *rest)
        return form if name.startswith("torch") else lambda images: form(images) + 0.01

    build = Forms._build
    monkeypatch.setattr(Forms, "_build", skewed)
    assert runner_for(fast=True).scores.name.startswith("torch")
    assert "disagrees" in caplog.text


def test_a_branch_on_the_batch_size_is_not_frozen_into_a_graph():
    class Branching(nets.Spy):
        def forward(self, images):
            return self.network(images) * (2 if len(images) == 2 else 1)

    runner = runner_for(Branching(nets.convnet()), fast=True)
    images = (torch.from_numpy(pictures(3)) / 255).to(DEVICE)
    torch.testing.assert_close(runner.scores.forward(images), runner.plain(images))


def test_folding_removes_batch_norm_and_leaves_the_original_alone():
    network, images = real_architecture("resnet18"), torch.rand(2, *SHAPE)
    before = network(images)
    fast = folded(network)
    assert not any(isinstance(module, nn.BatchNorm2d) for module in fast.modules())
    torch.testing.assert_close(fast(images), before, atol=1e-4, rtol=0)
    assert torch.equal(network(images), before)


@pytest.mark.skipif(DEVICE.type != "cpu", reason="only the CPU exports")
def test_a_kept_graph_spares_the_export_and_a_damaged_one_is_made_again(tmp_path, monkeypatch):
    def backend():
        return Runner(nets.convnet(), torch.rand(3, 12, 12), exported=tmp_path / "toy.onnx").scores.name

    (tmp_path / "toy.onnx").write_bytes(b"cut sho")
    assert backend() == "openvino"
    monkeypatch.delattr(torch.onnx, "export")
    assert backend() == "openvino"


def test_graphs_are_few_and_waste_little():
    sizes = {count: padded_size(count) for count in range(1, 4097)}
    assert len(set(sizes.values())) <= 24
    assert all(count <= size < 1.5 * count for count, size in sizes.items())
