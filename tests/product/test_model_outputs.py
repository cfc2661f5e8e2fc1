"""Models as people have them run without a wrapper, and outputs that are not logits are refused."""

import collections
import pickle
import random
import subprocess
import sys
import types

import numpy as np
import pytest
import timm
import torch
import torchvision
from torch import nn

from sweep import InputError
from sweep.models.classes import Classes
from sweep.models.model import Model, ModelSpec, model_for_planning
from tests import nets
from tests.product.jobs import NETS, results_of, toy_images

SHAPE = (3, 12, 12)
IMAGES = torch.rand(3, *SHAPE, generator=torch.Generator().manual_seed(5))
Pair = collections.namedtuple("Pair", "features logits")


class Around(nn.Module):
    def __init__(self, function, body=None):
        super().__init__()
        self.function, self.body = function, body or nets.convnet()

    def forward(self, images):
        return self.function(self.body, images)


def model_of(function, body=None, **keys):
    return Model(ModelSpec(module=Around(function, body), **keys), SHAPE)


def in_autocast(body, images):
    with torch.autocast("cpu", torch.bfloat16):
        return body(images)


@pytest.mark.parametrize(
    ("function", "output"),
    [
        (lambda body, x: {"features": x.flatten(1), "logits": body(x)}, None),
        (lambda body, x: {"out": body(x), "maps": x}, None),
        (lambda body, x: (body(x), x.flatten(1)), None),
        (lambda body, x: Pair(x.flatten(1), body(x)), None),
        (lambda body, x: types.SimpleNamespace(logits=body(x)), None),
        (lambda body, x: {"a": -body(x), "b": body(x)}, "b"),
        (lambda body, x: [x.flatten(1), body(x)], 1),
    ],
)
def test_logits_are_found_in_what_a_model_returns(function, output):
    classifier = pickle.loads(model_of(function, output=output).pickled(SHAPE, "logits"))
    assert torch.equal(classifier(IMAGES), nets.convnet().eval()(IMAGES))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda body, x: {"a": body(x), "b": body(x)}, "output = 'a' or 'b'"),
        (lambda body, x: (body[:-1](x), body(x)), "position as `output`"),
        (lambda body, x: {"maps": x}, "returns a dict"),
        (lambda body, x: body(x)[:, :1], r"return \(0, z\)"),
    ],
)
def test_an_ambiguous_output_names_the_key_that_settles_it(function, message):
    with pytest.raises(InputError, match=message):
        model_of(function)


@pytest.mark.parametrize(
    ("function", "kind"),
    [
        (in_autocast, torch.float32),
        (lambda body, x: body(x.bfloat16()), torch.bfloat16),
        (lambda body, x: body(x.half()), torch.half),
    ],
)
def test_a_model_in_reduced_precision_runs_in_its_own_type(job, out, function, kind):
    network = Around(function, nets.convnet().to(kind)).eval()
    assert torch.equal(Model(ModelSpec(module=network), SHAPE).classifier()(IMAGES), network(IMAGES).float())
    job["models"] = [{"name": "mine", "module": network, "backend": "torch"}]
    assert results_of(job, out)["success"].sum() >= 5


def quantised_toy():
    from torch.ao import quantization

    network = nn.Sequential(quantization.QuantStub(), *nets.convnet(), quantization.DeQuantStub()).eval()
    network.qconfig = quantization.get_default_qconfig("x86")
    quantization.prepare(network, inplace=True)(torch.from_numpy(toy_images(40)).permute(0, 3, 1, 2) / 255)
    return quantization.convert(network)


@pytest.mark.filterwarnings("ignore")
def test_a_quantised_module_reaches_another_process_and_its_packed_weights_count(job, out):
    network = quantised_toy()
    model = Model(ModelSpec(module=network), SHAPE)
    script = "import pickle, sys; model, x = pickle.load(sys.stdin.buffer); print(pickle.loads(model)(x).tolist())"
    sent = pickle.dumps((model.pickled(SHAPE, "logits"), IMAGES))
    assert subprocess.check_output([sys.executable, "-c", script], input=sent).decode().strip() == str(
        network(IMAGES).tolist()
    )
    assert Model(ModelSpec(module=network), SHAPE).card.model_id == model.card.model_id

    job |= {
        "models": [{"name": "int8", "module": network}],
        "attacks": [{"name": "square", "eps": "32/255", "max_queries": 200}],
    }
    assert results_of(job, out)["success"].sum() >= 4
    network[-2].set_weight_bias(network[-2].weight(), network[-2].bias() + 1)
    assert Model(ModelSpec(module=network), SHAPE).card.model_id != model.card.model_id


@pytest.mark.parametrize(
    "function",
    [
        lambda body, x: body(x).sigmoid(),
        lambda body, x: 1 / (1 + torch.exp(-body(x))),
        lambda body, x: (torch.sigmoid(body(x)) + torch.sigmoid(body(x.flip(3)))) / 2,
        lambda body, x: {"logits": nn.functional.sigmoid(body(x) / 100).view(-1, 5)},
        lambda body, x: torch.from_numpy(0.5 + np.tanh(body(x).detach().numpy()) / 2),
    ],
)
def test_sigmoids_are_refused_with_the_remedy(function):
    with pytest.raises(InputError, match="remove the final sigmoid"):
        model_of(function)


def test_a_label_of_several_classes_is_refused_as_such():
    with pytest.raises(InputError, match="lists several classes"):
        Classes(14).index("3;7")


def headless(name):
    if name == "torchvision":
        network = torchvision.models.ResNet(torchvision.models.resnet.BasicBlock, [1, 1, 1, 1])
        return nn.Sequential(*list(network.children())[:-1], nn.Flatten())
    return timm.create_model(name, num_classes=0, **({"img_size": 32} if "vit" in name else {}))


@pytest.mark.parametrize("name", ["torchvision", "test_vit", "test_convnext", "test_resnet"])
def test_a_feature_extractor_is_refused_until_it_has_a_classifier(name):
    features = headless(name).eval()
    with pytest.raises(InputError, match="feature extractor"):
        Model(ModelSpec(module=features), (3, 32, 32))
    head = nn.Linear(features(torch.rand(1, 3, 32, 32)).shape[1], 64)
    assert Model(ModelSpec(module=nn.Sequential(features, head)), (3, 32, 32)).card.class_count == 64


@pytest.mark.parametrize(
    "name", ["vit_small_patch14_dinov2.lvd142m", "vit_base_patch16_224.mae", "vit_base_patch32_clip_224.openai"]
)
def test_published_feature_extractors_are_refused_before_any_download(name):
    for build in (Model, model_for_planning):
        with pytest.raises(InputError, match="feature extractor"):
            build(ModelSpec(arch=f"timm/{name}"), SHAPE)


@pytest.mark.parametrize(
    "network",
    [
        Around(lambda body, x: body(x) / 1000 + 0.5),
        Around(lambda body, x: body(x).log_softmax(dim=1)),
        Around(lambda body, x: body(x.sigmoid()) / 1000 + 0.5),
        Around(lambda body, x: body(x) + torch.rand(5, generator=torch.Generator().manual_seed(0))),
        nn.Sequential(nn.Conv2d(3, 256, 1), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()),
        nn.Sequential(nn.Conv2d(3, 10, 1), nn.BatchNorm2d(10), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()),
        nn.Sequential(collections.OrderedDict(body=nets.convnet(classes=64), head=nn.Identity())),
    ],
)
def test_real_logits_are_never_refused(network):
    assert torch.equal(Model(ModelSpec(module=network), SHAPE).classifier()(IMAGES), network.eval()(IMAGES))


OWN_TORCH, OWN_NUMPY, OWN_PYTHON = torch.Generator(), np.random.default_rng(0), random.Random(0)


@pytest.mark.parametrize(
    "draw",
    [
        lambda: torch.rand(()),
        lambda: np.random.rand(),
        lambda: random.random(),
        lambda: torch.rand((), generator=OWN_TORCH),
        lambda: OWN_NUMPY.random(),
        lambda: OWN_PYTHON.random(),
        lambda: np.random.default_rng().random(),
        lambda: random.Random().random(),
    ],
)
def test_a_model_that_seldom_flips_its_answer_is_refused_every_time(draw):
    for seed in range(3):
        with pytest.raises(InputError, match="draws random numbers"):
            model_of(lambda body, x: body(x) * (-1 if draw() < 0.03 else 1), seed=seed)


def test_a_checkpoint_may_have_a_wrappers_prefix_and_keys_but_not_another_networks(tmp_path):
    first, second = (nets.convnet(seed=seed).eval() for seed in (1, 2))

    def under(prefix, network):
        return {prefix + key: value for key, value in network.state_dict().items()}

    def logits(content, prefix=None):
        torch.save(content, tmp_path / "a.ckpt")
        recipe = ModelSpec(factory=(NETS, "convnet"), weights=tmp_path / "a.ckpt", weights_prefix=prefix)
        return Model(recipe, SHAPE).classifier()(IMAGES)

    loss = {"loss.weight": torch.ones(5)}
    for state in (under("net.", first) | loss, under("", first) | loss, under("a.module.", first)):
        assert torch.equal(logits({"epoch": 1, "state_dict": state}), first(IMAGES))
    for both in (under("net.", first) | under("ema.", second), {"net": under("", first), "ema": under("", second)}):
        with pytest.raises(InputError, match=r'weights_prefix = "ema\." or "net\."'):
            logits(both)
        assert torch.equal(logits(both, "ema"), second(IMAGES))
    with pytest.raises(InputError, match=r"unexpected 7\.weight"):
        logits(under("net.", nn.Sequential(*first, nn.Linear(5, 5))))
    with pytest.raises(InputError, match=r"lacks 6\.weight, 6\.bias$"):
        logits(under("net.", first[:-1]))
