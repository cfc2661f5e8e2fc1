"""Each probe against a slow, literal version of paper 1's procedure."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from sweep.attacks.goals import Goal
from sweep.engine.messages import ProbeTask
from sweep.engine.prober import measure
from sweep.errors import InputError
from sweep.models.bagnet import bagnet17
from sweep.models.classifier import Classifier
from sweep.models.readouts import Penultimate, find_head, patch_logits
from sweep.models.zoo import ZOO
from sweep.probes import PROBES
from sweep.probes.activations import Activations
from sweep.probes.bandstop import Bandstop
from sweep.probes.boost import Boost
from sweep.probes.heatmap import Heatmap, Texture
from sweep.probes.patch import Patch
from sweep.probes.shuffle import Shuffle
from sweep.probes.tiles import shuffled, tile_order
from sweep.probes.transfer import Transfer
from sweep.testing.harness import pictures, runner_for
from tests import nets

SEED, GOAL, MEAN = 5, Goal(1, 3), (0.4, 0.5, 0.6)
shapes = pytest.mark.parametrize("shape", [(3, 16, 16), (1, 17, 31)])


def pair_of(shape):
    clean = pictures(1, shape)[0]
    return clean, (clean + np.random.default_rng(1).integers(-40, 41, shape)).clip(0, 255).astype(np.uint8)


def measured(probe, network, clean, adversarial):
    probe = probe.fitted(clean.shape, MEAN)
    parts = range(probe.parts(clean.shape, adversarial is None))
    tasks = [ProbeTask(str(part), clean, adversarial, GOAL, probe, part, SEED) for part in parts]
    results = measure(runner_for(network, probe.view_shape(clean.shape)), tasks)
    return {name: np.concatenate([each.columns[name] for each in results]) for name in results[0].columns}


def assert_scores(probe, shape, literal, atol=1e-5, baseline=False):
    """`literal` gives the image of each view, in order, from the two images as floats."""
    clean, adversarial = pair_of(shape)
    found = measured(probe, nets.convnet(shape[0], scale=5), clean, None if baseline else adversarial)
    views = np.stack(list(literal(clean / 255, (clean if baseline else adversarial) / 255)))
    expected = nets.convnet(shape[0], scale=5).eval()(torch.tensor(views, dtype=torch.float32)).softmax(dim=1).detach()
    assert expected[:, 1].std() > 10 * atol
    np.testing.assert_allclose(np.column_stack([found["p_label"], found["p_target"]]), expected[:, [1, 3]], atol=atol)
    return found


def literal_shuffle(image, tile, draw=0):
    if not tile:
        return image
    corners = list(itertools.product(*(range(0, side - tile + 1, tile) for side in image.shape[1:])))
    result = image.copy()
    for (y, x), source in zip(corners, tile_order(SEED, len(corners), draw), strict=True):
        top, left = corners[source]
        result[:, y : y + tile, x : x + tile] = image[:, top : top + tile, left : left + tile]
    return result


def hybrid(clean, adversarial, rows, columns):
    image = clean.copy()
    image[:, rows, columns] = adversarial[:, rows, columns]
    return image


@shapes
def test_patch(shape):
    def literal(clean, adversarial):
        for tile in (1, 5):
            for y, x in itertools.product(range(0, shape[1], tile), range(0, shape[2], tile)):
                yield hybrid(clean, adversarial, slice(y, y + tile), slice(x, x + tile))

    assert_scores(Patch(tiles=(5, 1)), shape, literal)


@shapes
@pytest.mark.parametrize("baseline", [False, True])
def test_shuffle_and_transfer_use_one_order_for_both_images(shape, baseline):
    def literal(_, image):
        return (literal_shuffle(image, tile, draw) for tile in (4, 8) for draw in range(3))

    assert_scores(Shuffle(tiles=(4, 8), orders=3), shape, literal, baseline=baseline)
    assert_scores(
        Transfer(tiles=(4, 8)), shape, lambda _, z: (literal_shuffle(z, tile) for tile in (0, 4, 8)), baseline=baseline
    )


@given(st.integers(0, 2**63 - 1), st.integers(1, 8))
def test_a_shuffle_moves_something_and_loses_nothing(seed, tile):
    image = torch.arange(2 * 16 * 19.0).view(2, 16, 19)
    result = shuffled(image, tile, seed)
    assert not torch.equal(result, image) and torch.equal(result.flatten(1).sort().values, image.flatten(1))


@shapes
def test_bandstop(shape):
    def literal(_, adversarial):
        radius = np.hypot(*(np.indices(shape[1:]) - np.array(shape[1:])[:, None, None] // 2))
        for tile, centre in itertools.product((0, 4), (2, 5, 9)):
            channels = []
            for channel in literal_shuffle(adversarial, tile):
                spectrum = np.fft.fftshift(np.fft.fft2(channel))
                spectrum[(centre - 2 < radius) & (radius < centre + 2)] = 0
                back = np.abs(np.fft.ifft2(np.fft.ifftshift(spectrum)))
                channels.append(((back - back.min()) / np.ptp(back) * 255).astype(np.uint8))
            yield np.stack(channels) / 255

    assert_scores(Bandstop(tiles=(4,), centres=(2, 5, 9), width=4), shape, literal, atol=1e-3)


@shapes
def test_boost_and_its_control(shape):
    spy, (clean, adversarial) = nets.Spy(nets.convnet(shape[0])), pair_of(shape)
    grey, louder = np.full(shape, 128, dtype=np.uint8), (128 + (adversarial.astype(int) - clean) // 4).astype(np.uint8)
    found = measured(Boost(tiles=(4,), largest=1.0, factors=1), spy, grey, louder)
    assert (found["tile"].tolist(), found["control"].tolist()) == ([0, 0, 4, 4], [False, True] * 2)
    attack, control = torch.cat(spy.seen)[-4:-2].numpy() - 128 / 255
    assert (
        control.std() == pytest.approx(attack.std(), rel=0.12)
        and abs(np.corrcoef(attack.ravel(), control.ravel())[0, 1]) < 0.15
    )

    found = measured(Boost(tiles=(4,)), spy, clean, adversarial)
    views = torch.cat(spy.seen)[-240:][~found["control"]]
    noise = (adversarial.astype(float) - clean) / 255
    expected = [
        literal_shuffle((clean / 255 + percent / 100 * noise).clip(0, 1), tile)
        for tile in (0, 4)
        for percent in range(5, 301, 5)
    ]
    np.testing.assert_allclose(views, expected, atol=1e-6)


@shapes
@pytest.mark.parametrize("stride", [1, 4])
def test_the_fifth_heatmap(shape, stride):
    def literal(clean, adversarial):
        for y, x in itertools.product(*(range(stride // 2, side, stride) for side in shape[1:])):
            yield hybrid(clean, adversarial, slice(max(0, y - 2), y + 3), slice(max(0, x - 2), x + 3))

    assert_scores(Heatmap(window=5, stride=stride), shape, literal)


def test_bagnets_64_passes_equal_scoring_each_patch():
    torch.manual_seed(0)
    network, (_, image) = bagnet17(5), pair_of((3, 10, 19))
    for _ in range(10):
        network(torch.randn(2, 3, 25, 25))
    bagnet = Classifier(network, MEAN, (0.2, 0.3, 0.4))
    padded = nn.functional.pad((torch.from_numpy(image)[None] / 255 - bagnet.mean) / bagnet.std, (8, 8, 8, 8))[0]
    patches = torch.stack([padded[:, y : y + 17, x : x + 17] for y in range(10) for x in range(19)])
    expected = network(patches)
    found = measured(Texture(), patch_logits(bagnet), image, image)
    assert Texture().passes((3, 224, 224), False) == 64 and len(found["y"]) == 190
    in_order = np.lexsort((found["x"], found["y"]))
    ours = np.column_stack([found["logit_label"], found["logit_target"]])[in_order]
    np.testing.assert_allclose(ours, expected[:, [1, 3]], atol=1e-3 * expected[:, 1].std().item())


def test_activations_are_the_last_layers_input():
    classifier, (clean, adversarial) = Classifier(nets.convnet(), MEAN, (0.5,)), pair_of((3, 12, 12))
    head = find_head(classifier, clean.shape, 5, None)
    expected = classifier.network[:-1]((torch.from_numpy(np.stack([adversarial, clean])) / 255 - classifier.mean) / 0.5)
    weights = classifier.network[-1].weight.clone()
    after, before = (
        measured(Activations(), Penultimate(classifier, head), clean, image) for image in (adversarial, None)
    )
    np.testing.assert_allclose(np.vstack([after["units"], before["units"]]), expected, atol=1e-5)
    np.testing.assert_array_equal(np.vstack([before["label_weights"], before["target_weights"]]), weights[[1, 3]])


@pytest.mark.parametrize(
    "name", ["vgg11", "squeezenet1_1", "timm:vit_tiny_patch16_224", "timm:convnext_atto", "zoo:cifar10/googlenet"]
)
def test_the_head_is_found_in_any_kind_of_network(name):
    import timm
    import torchvision

    library, _, name = name.rpartition(":")
    with torch.device("meta"):
        build = {
            "": torchvision.models.get_model,
            "timm": timm.create_model,
            "zoo": lambda name, **_: ZOO[name].build(7),
        }
        network = build[library](name, num_classes=7)
        classifier = Classifier(nn.Identity(), (0.0,), (1.0,)).to("meta")
        classifier.network = network.eval()
        readout = Penultimate(classifier, find_head(classifier, (3, 224, 224), 7, None))
        assert readout(torch.empty(2, 3, 224, 224)).shape == (2, readout.head.weight.shape[1])
        with pytest.raises(InputError, match="unknown head"):
            find_head(classifier, (3, 224, 224), 7, "last")


def test_defaults_are_the_papers_at_224_and_scale_with_the_image():
    at = {
        side: {name: kind().fitted((3, side, side), MEAN) for name, kind in PROBES.items()} for side in (224, 32, 299)
    }
    assert at[224]["patch"].tiles == at[224]["shuffle"].tiles == (16, 32, 56, 112)
    assert (at[224]["bandstop"].centres, at[224]["bandstop"].width) == (tuple(range(15, 106, 10)), 30)
    assert (at[224]["boost"].tiles, at[224]["heatmap"].window) == ((32, 56, 112), 17)
    assert (at[32]["shuffle"].tiles, at[299]["shuffle"].tiles) == ((2, 4, 8, 16), (21, 42, 74, 149))
    assert Heatmap(stride=1).fitted((3, 224, 224), MEAN).passes((3, 224, 224), False) == 50_176
