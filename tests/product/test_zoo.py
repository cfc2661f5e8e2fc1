import csv
import hashlib
import re
from dataclasses import replace

import huggingface_hub
import numpy as np
import pytest
import safetensors.torch
import timm
import torch
import torchvision

from sweep import InputError
from sweep.images import pixels
from sweep.models.classifier import Classifier
from sweep.models.downloads import HubFile, WebFile
from sweep.models.model import Model, ModelSpec
from sweep.models.zoo import ZOO

IMAGENET = [name for name in ZOO if "/" not in name]
TORCHVISION_NAMES = {"shufflenet_v2": "shufflenet_v2_x1_0", "mnasnet": "mnasnet1_0", "resnet50_sin": "resnet50"}
# From paper 2's Table III, and worked out from BagNet's layer sizes.
OTHER_COUNTS = {"xception": 22_855_952, "bagnet17": 16_213_032}


def count(network):
    return sum(parameter.numel() for parameter in network.parameters())


def shapes(state):
    return {key: tensor.shape for key, tensor in state.items()}


def skeleton(name):
    """With no storage, so that building and running cost nothing."""
    with torch.device("meta"):
        return ZOO[name].build(ZOO[name].classes).eval()


def test_the_zoo_has_both_papers_models():
    assert len(IMAGENET) == 21
    assert [sum(name.startswith(f"{dataset}/") for name in ZOO) for dataset in ("cifar10", "cifar100")] == [21, 19]


@pytest.mark.parametrize("name", IMAGENET)
def test_imagenet_models_have_their_sources_size_and_weights(name):
    network, architecture = skeleton(name), ZOO[name]
    assert network(torch.empty(2, 3, *architecture.size, device="meta")).shape == (2, 1000)
    if name in OTHER_COUNTS:
        assert count(network) == architecture.parameters == OTHER_COUNTS[name]
        return
    original = torchvision.models.get_model_weights(TORCHVISION_NAMES.get(name, name))["IMAGENET1K_V1"]
    side_head = count(torchvision.models.inception.InceptionAux(768, 1000)) if name == "inception_v3" else 0
    assert count(network) == architecture.parameters == original.meta["num_params"] - side_head
    if isinstance(architecture.source, HubFile):
        assert architecture.source.repository == timm.get_pretrained_cfg(f"{name}.tv_in1k").hf_hub_id
        with torch.device("meta"):
            published = (architecture.convert or dict)(timm.create_model(name).state_dict())
        assert shapes(published) == shapes(network.state_dict())
    else:
        assert architecture.source.url == original.url or name == "resnet50_sin"


@pytest.mark.parametrize("name", [name for name in ZOO if "/" in name])
def test_cifar_forms_have_their_datasets_classes(name):
    assert skeleton(name)(torch.empty(2, 3, 32, 32, device="meta")).shape == (2, int(name.partition("/")[0][5:]))


@pytest.mark.parametrize(
    ("name", "side"),
    {
        "cifar10/resnet50": 4,
        "cifar10/vgg19": 1,
        "cifar10/googlenet": 8,
        "cifar100/googlenet": 4,
        "cifar10/inception_v3": 6,
        "cifar10/xception": 4,
        "cifar10/mobilenet_v2": 4,
        "cifar100/mobilenet_v2": 5,
        "bagnet17": 26,
    }.items(),
)
def test_the_last_feature_map_has_the_size_that_the_strides_imply(name, side):
    network, sides = skeleton(name), []
    for module in network.modules():
        if isinstance(module, torch.nn.AdaptiveAvgPool2d):
            module.register_forward_pre_hook(lambda _, inputs: sides.append(inputs[0].shape[-1]))
    network(torch.empty(2, 3, *ZOO[name].size, device="meta"))
    assert sides == [side]


def test_a_bagnet_feature_sees_one_patch_of_17():
    features, images = ZOO["bagnet17"].build(10).eval()[:-3], torch.rand(1, 3, 49, 49, requires_grad=True)
    (gradient,) = torch.autograd.grad(features(images)[0, :, 1, 2].sum(), images)
    rows, columns = gradient[0].abs().sum(dim=0).nonzero().T
    assert [rows.min(), rows.max(), columns.min(), columns.max()] == [8, 24, 16, 32]


def test_bagnets_shortcut_drops_its_last_row_and_column():
    shortcut = ZOO["bagnet17"].build(10).eval().layer1[0].downsample
    for side in (9, 10):
        features, kept = torch.rand(1, 64, side, side), (side - 3) // 2 + 1
        torch.testing.assert_close(shortcut(features), shortcut[1](shortcut[0](features))[..., :kept, :kept])


def as_published(name):
    """A network with random weights from the source's own library, and its checkpoint in the source's form."""
    if name in ("vgg11", "inception_v3", "xception"):
        options = {"aux_logits": True} if name == "inception_v3" else {}
        network = timm.create_model({"xception": "legacy_xception"}.get(name, name), **options)
    else:
        options = {"transform_input": True, "init_weights": False} if name == "googlenet" else {}
        network = torchvision.models.get_model(TORCHVISION_NAMES.get(name, name), **options)
    state = dict(network.state_dict())
    if name == "densenet121":
        state = {re.sub(r"(denselayer\d+\.[a-z]+)(\d)", r"\1.\2", key): value for key, value in state.items()}
    if name == "resnet50_sin":
        state = {"epoch": 60, "state_dict": {f"module.{key}": value for key, value in state.items()}}
    units = network.pretrained_cfg if hasattr(network, "pretrained_cfg") else vars(ZOO["resnet50"])
    return Classifier(network, units["mean"], units["std"]), state


@pytest.mark.parametrize(
    "name", ["vgg11", "densenet121", "inception_v3", "xception", "googlenet", "mnasnet", "resnet50_sin"]
)
def test_checkpoints_in_their_published_form_give_the_publishers_logits(name, tmp_path):
    original, state = as_published(name)
    path = tmp_path / ("model.safetensors" if name in ("vgg11", "inception_v3") else "model.pth.tar")
    (safetensors.torch.save_file if path.suffix == ".safetensors" else torch.save)(state, path)
    ours, images = Model(ModelSpec(arch=name, weights=path), (3, 1, 1)).classifier(), torch.rand(1, 3, *ZOO[name].size)
    path.unlink()
    expected = original(images)
    expected = expected[0] if isinstance(expected, tuple) else expected
    torch.testing.assert_close(ours(images), expected, rtol=1e-3, atol=1e-4 * expected.abs().max().item())


def test_a_download_is_checked_cached_and_never_replaced_by_other_weights(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
    torch.save(ZOO["shufflenet_v2"].build(1000).state_dict(), tmp_path / "file")
    digest = hashlib.sha256((tmp_path / "file").read_bytes()).hexdigest()[:8]

    def model_from(name):
        monkeypatch.setitem(ZOO, name, replace(ZOO["shufflenet_v2"], source=WebFile((tmp_path / name).as_uri())))
        return Model(ModelSpec(arch=name), (3, 1, 1))

    for name in ("absent-00000000.pth", "changed-00000000.pth"):
        with pytest.raises(InputError, match=f"fetch file://.*{name} and save it as .*/checkpoints/{name}"):
            model_from(name)
        assert not list(tmp_path.glob("torch/hub/checkpoints/*"))
        (tmp_path / "changed-00000000.pth").write_bytes((tmp_path / "file").read_bytes())
    (tmp_path / "file").rename(tmp_path / f"net-{digest}.pth")
    first = model_from(f"net-{digest}.pth").card
    (tmp_path / f"net-{digest}.pth").unlink()
    assert model_from(f"net-{digest}.pth").card.model_id == first.model_id


@pytest.mark.parametrize("name", ["resnet50", "densenet121"])
def test_published_weights_classify_real_photos(data, name):
    network = Model(ModelSpec(arch=name), (3, 1, 1)).classifier()
    rows = list(csv.DictReader((data / "imagenet-100/labels.csv").read_text().splitlines()))[::4]
    images = [pixels.prepare(pixels.decode(data / "imagenet-100" / row["file"]), (3, 224, 224), "crop") for row in rows]
    predicted = [network(torch.from_numpy(image)[None] / 255).argmax().item() for image in images]
    assert np.mean(np.array(predicted) == [int(row["label"]) for row in rows]) >= 0.7


@pytest.mark.parametrize("name", ["net-300e.pth", "net-20230115.pth", "net-.pth"])
def test_not_every_ending_of_a_files_name_is_a_digest(tmp_path, monkeypatch, name):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
    (tmp_path / name).write_text("weights")
    assert WebFile((tmp_path / name).as_uri()).fetch().read_text() == "weights"


def test_a_repository_without_safetensors_gives_its_torch_checkpoint(tmp_path, monkeypatch):
    class Absent(huggingface_hub.errors.RemoteEntryNotFoundError):
        def __init__(self):
            pass

    def download(repository, name):
        if name != "pytorch_model.bin":
            raise Absent
        torch.save(network.state_dict(), tmp_path / name)
        return tmp_path / name

    network, images = timm.create_model("test_resnet").eval(), torch.rand(1, 3, 160, 160)
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *_: None)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    ours = Model(ModelSpec(arch="timm/test_resnet.r160_in1k"), (3, 1, 1)).classifier()
    assert torch.equal(ours.network(images), network(images))
