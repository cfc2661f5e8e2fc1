"""A model sees the images that its publisher, and its user, mean it to see."""

import csv
import socket

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
import torchvision
from hypothesis import example, given
from hypothesis import strategies as st
from PIL import Image, ImageOps
from typer.testing import CliRunner

import sweep
from sweep import InputError
from sweep.cli import app
from sweep.images import pixels
from sweep.images.arrays import Arrays
from sweep.job.load import bundled_jobs, load_job
from sweep.models.downloads import HubFile
from sweep.models.model import Model, ModelSpec
from sweep.models.zoo import ZOO, find_architecture
from sweep.planning.plan import plan_job
from sweep.planning.study import Study
from sweep.store.export import export_images
from tests import nets
from tests.product.jobs import labels_by, results_of, run, save_picture, write_job
from tests.product.test_zoo import IMAGENET, TORCHVISION_NAMES

SIDES = st.integers(40, 500)
# One for each way of cropping and filtering that timm's configurations have.
TIMM_NAMES = list(
    {
        (each.crop_mode, each.interpolation, each.input_size[1] == each.input_size[2], each.crop_pct > 1): name
        for name in timm.list_pretrained()
        if (each := timm.get_pretrained_cfg(name)).input_size[1] < 500
    }.values()
)


def noise(height, width):
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (height, width, 3), dtype=np.uint8))


def as_we_prepare(picture, name):
    architecture = find_architecture(name)
    return torch.from_numpy(pixels.prepare(picture, (3, *architecture.size), architecture.resize))


@example("inception_v3", 400, 500)
@given(st.sampled_from(sorted(set(IMAGENET) - {"xception", "bagnet17"})), SIDES, SIDES)
def test_the_zoo_resizes_as_torchvision_publishes(name, height, width):
    if (height, width) != ZOO[name].size:
        weights = torchvision.models.get_model_weights(TORCHVISION_NAMES.get(name, name))["IMAGENET1K_V1"]
        expected = weights.transforms(mean=[0] * 3, std=[1] * 3)(picture := noise(height, width))
        assert torch.equal(as_we_prepare(picture, name) / 255, expected)


@pytest.mark.parametrize("name", [*(f"timm/{name}" for name in TIMM_NAMES), "xception"])
def test_timm_models_resize_as_timm_does(name):
    config = timm.get_pretrained_cfg(
        name.removeprefix("timm/").replace("xception", "legacy_xception", name == "xception")
    )
    transform = timm.data.create_transform(
        **timm.data.resolve_data_config(pretrained_cfg=config.to_dict()), normalize=False
    )
    for height, width in np.random.default_rng(0).integers(40, 500, (5, 2)):
        assert torch.equal(as_we_prepare(picture := noise(height, width), name), transform(picture))


def photos(data, step):
    rows = list(csv.DictReader((data / "imagenet-100/labels.csv").read_text().splitlines()))[::step]
    return [data / "imagenet-100" / row["file"] for row in rows]


def test_resnet50_gets_torchvisions_input_and_top_class_on_real_photos(data):
    job = {"images": {"path": data / "imagenet-100"}, "models": [{"name": "resnet50"}], "attacks": [{"name": "bim"}]}
    study, transform = Study(load_job(job)), torchvision.models.ResNet50_Weights.IMAGENET1K_V1.transforms()
    theirs, (model,) = torchvision.models.resnet50().eval(), study.axes.models
    theirs.load_state_dict(safetensors.torch.load_file(ZOO["resnet50"].weights_file()))
    ours = model.classifier()
    assert len(study.dataset.source.entries) == 100
    for index, entry in enumerate(study.dataset.source.entries):
        study.dataset.read(index)
        image = torch.from_numpy(study.dataset.clean_image(model, index))[None] / 255
        upright = ImageOps.exif_transpose(Image.open(data / "imagenet-100" / entry.name))
        expected = transform(upright.convert("RGB"))[None]
        torch.testing.assert_close((image - ours.mean) / ours.std, expected)
        if index % 50 == 0:
            assert ours(image).argmax() == theirs(expected).argmax()


def test_an_image_of_the_models_size_keeps_its_pixels_and_its_id(job, tmp_path):
    pictures = noise(224, 224), noise(240, 300)
    for number, picture in enumerate(pictures):
        save_picture(tmp_path / f"flat/{number}.png", np.asarray(picture))
    torch.save(ZOO["shufflenet_v2"].build(1000).state_dict(), tmp_path / "net.pt")
    job["models"], found = [{"name": "shufflenet_v2", "weights": tmp_path / "net.pt"}], []
    for fit in ({}, {"fit": "crop"}):
        study = Study(load_job(job | {"images": {"path": tmp_path / "flat", **fit}}))
        study.dataset.readable([0, 1])
        found.append(study.dataset.clean_ids(study.axes.models[0], [0, 1]))
        np.testing.assert_array_equal(
            study.dataset.clean_image(study.axes.models[0], 0).transpose(1, 2, 0), pictures[0]
        )
    assert (found[0] == found[1]).all(axis=1).tolist() == [True, False]


def test_the_papers_jobs_keep_their_own_fit():
    images = [load_job(name).file.images for name in bundled_jobs() if name.startswith("paper")]
    assert {each.fit for each in images if "cifar" not in each.path} == {"crop", "squash"}


@pytest.mark.parametrize("name", ["microsoft/resnet-50"])
def test_a_transformers_classifier_agrees_with_its_pipeline_and_needs_no_network_once_cached(data, name, monkeypatch):
    transformers = pytest.importorskip("transformers")
    folder = find_architecture(f"hf/{name}").weights_file().parent
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("it opened a connection"))
    model = Model(ModelSpec(arch=f"hf/{name}"), (3, 1, 1))
    classifier, pipeline = model.classifier(), transformers.pipeline("image-classification", str(folder))
    assert model.classes.index("n02951358") == 472
    for file in photos(data, 50):
        image = pixels.prepare(pixels.decode(file), model.card.shape, model.card.resize)
        confidence, predicted = classifier(torch.from_numpy(image)[None] / 255)[0].softmax(dim=0).max(dim=0)
        best = pipeline(str(file))[0]
        assert pipeline.model.config.id2label[int(predicted)] == best["label"]
        assert confidence.item() == pytest.approx(best["score"], abs=0.01)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A folder that stands in for every repository."""
    pytest.importorskip("transformers")

    def cached(file):
        return next((path for name in file._names if (path := tmp_path / name).exists()), None)

    monkeypatch.setattr(HubFile, "cached", cached)
    return tmp_path


def tiny_vit(kind):
    import transformers

    sizes = {"image_size": 12, "patch_size": 6, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    config = transformers.ViTConfig(
        **sizes, num_hidden_layers=1, initializer_range=0.5, id2label={0: "ant", 1: "bee", 2: "cat"}
    )
    transformers.set_seed(0)
    return getattr(transformers, kind)(config), transformers.ViTImageProcessor(size={"height": 12, "width": 12})


def test_a_transformers_classifier_in_shards_is_attacked_and_one_without_a_head_is_refused(hub, job, out):
    network, processor = tiny_vit("ViTForImageClassification")
    network.save_pretrained(hub, max_shard_size="2KB"), processor.save_pretrained(hub)
    np.savez(job["images"]["path"], images=np.load(job["images"]["path"])["images"])
    job["models"] = [{"name": "hf/some/one", "backend": "torch"}]
    job["attacks"] = [{"name": "pgd", "eps": "64/255"}, {"name": "square", "eps": "64/255", "max_queries": 100}]
    assert set(results_of(job, out).filter("success")["attack"]) == {"pgd", "square"}
    assert sweep.open(out).models.collect()["classes"].to_list() == [["ant", "bee", "cat"]]
    tiny_vit("ViTModel")[0].save_pretrained(hub)
    with pytest.raises(InputError, match="feature extractor"):
        run(job, out)


def test_a_transformers_classifier_takes_weights_in_either_form(hub):
    network, processor = tiny_vit("ViTForImageClassification")
    network.save_pretrained(hub / "tuned"), processor.save_pretrained(hub)
    network.config.__class__(**network.config.to_dict() | {"id2label": dict(enumerate("abcde"))}).save_pretrained(hub)
    torch.save(network.state_dict(), hub / "state.pt")
    images = torch.rand(2, 3, 12, 12)
    for file in ("tuned/model.safetensors", "state.pt"):
        ours = Model(ModelSpec(arch="hf/some/one", weights=hub / file), (3, 1, 1)).classifier()
        torch.testing.assert_close(ours(images), network.eval()(images * 2 - 1).logits)


def test_a_repositorys_own_code_is_never_run(hub):
    (hub / "config.json").write_text('{"model_type": "mine", "auto_map": {"AutoConfig": "code.Config"}}')
    (hub / "preprocessor_config.json").write_text("{}")
    (hub / "code.py").write_text(f"open(r'{hub}/ran', 'w')")
    with pytest.raises(InputError, match="own code is never run"):
        find_architecture("hf/some/one")
    assert not (hub / "ran").exists()


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("ConvNext", {"size": {"shortest_edge": 224}}),
        ("ConvNext", {"size": {"shortest_edge": 384}}),
        *((kind, {}) for kind in ("ViT", "DeiT", "Bit", "Levit", "PoolFormer", "MobileNetV2", "EfficientNet", "Beit")),
    ],
)
def test_a_processors_steps_are_followed(hub, kind, options):
    import transformers

    processor = getattr(transformers, f"{kind}ImageProcessor")(**options)
    processor.save_pretrained(hub), transformers.ViTConfig().save_pretrained(hub)
    picture, architecture = noise(12, 16).resize((450, 310), Image.Resampling.BICUBIC), find_architecture("hf/some/one")
    mean, std = (torch.tensor(each).view(-1, 1, 1) for each in (architecture.mean, architecture.std))
    theirs = processor(picture, return_tensors="pt")["pixel_values"][0] * std + mean
    # The libraries filter with different arithmetic.
    assert (as_we_prepare(picture, "hf/some/one") / 255 - theirs).abs().mean() < 0.5 / 255


@given(st.sampled_from([2, 4, 5, 13]), st.integers(14, 20), st.integers(14, 20), st.booleans())
def test_every_band_of_an_array_is_kept_and_is_part_of_its_id(bands, height, width, channels_last):
    images = np.random.default_rng(0).integers(0, 255, (1, bands, height, width), dtype=np.uint8).repeat(2, axis=0)
    images[1, -1, 0, 0] += 1
    source = Arrays(images.transpose(0, 2, 3, 1) if channels_last else images, None)
    np.testing.assert_array_equal(pixels.prepare(source.load(1), (bands, height, width), "crop"), images[1])
    assert source.content(0).image_id != source.content(1).image_id
    last = Image.fromarray(images[0, -1]).resize((9, 7), Image.Resampling.BILINEAR)
    np.testing.assert_array_equal(pixels.prepare(source.load(0), (bands, 7, 9), "squash")[-1], last)


@pytest.mark.parametrize("bands", [4, 6])
def test_a_model_of_more_bands_is_attacked_on_all_of_them_and_one_of_three_is_refused(job, out, tmp_path, bands):
    images = np.random.default_rng(0).integers(0, 256, (4, 12, 12, bands), dtype=np.uint8)
    np.savez(job["images"]["path"], images=images, labels=labels_by(images, nets.convnet(channels=bands)))
    with pytest.raises(InputError, match=f"the images have {bands} bands"):
        run(job, out)
    job["models"][0] |= {"args": {"channels": bands}, "backend": "torch"}
    job["defenses"] = [{"name": name, "adaptive": [False, True]} for name in ("jpeg", "median", "bit_squeeze")]
    rows, store = results_of(job, out).filter("success", defense="none"), sweep.open(out)
    assert len(rows) >= 3
    export_images(store, tmp_path / "files")
    for row in rows.to_dicts():
        np.testing.assert_array_equal(store.clean_image(row["clean_id"]), images[int(row["image"])])
        (file,) = (tmp_path / "files").glob(f"{row['attack_id']}.*")
        exported = np.load(file) if file.suffix == ".npy" else np.array(Image.open(file))
        assert (exported != images[int(row["image"])]).any(axis=(0, 1)).all()
        assert labels_by(exported[None], nets.convnet(channels=bands)) == row["predicted"] != row["label"]


def test_plan_and_run_say_when_there_are_fewer_images_than_were_asked_for(job, out, capfd):
    job["images"]["count"], sentence = 100, "100 images were asked for, and only 6 qualify"
    assert (
        sentence
        in CliRunner().invoke(app, ["plan", write_job(job, out.with_name("job.toml")), "--out", str(out)]).output
    )
    run(job, out)
    assert sentence in " ".join(capfd.readouterr().err.split())
    job["images"]["count"] = 6
    assert plan_job(Study(load_job(job)), out).grid.selection.shortfall is None
