import os

import numpy as np
import pytest
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torchvision import transforms

from sweep import InputError
from sweep.images import pixels
from sweep.images.layouts import open_images
from sweep.job.load import load_job
from sweep.models.classes import Classes, dataset_classes
from sweep.planning.plan import plan_job
from sweep.planning.study import Study
from sweep.store.parts import scan
from tests.product.jobs import assert_same_rows, labels_by, results_of, run, save_picture, toy_images

NAMES = ["zebra", "ant", "mole", "bee", "cat"]


def test_every_layout_gives_the_same_cells(job, tmp_path):
    images, lines = toy_images(6), ["file,label"]
    for row, (image, label) in enumerate(zip(images, labels_by(images), strict=True)):
        save_picture(tmp_path / "classes" / NAMES[label] / f"é {row}.PNG", image)
        save_picture(tmp_path / "flat" / f"{row}.png", image)
        lines.append(f"flat/{row}.png,{label}")
    (tmp_path / "list.csv").write_text("\n".join(lines))
    for stray in ("flat/notes.txt", "flat/._0.png", "classes/.DS_Store"):
        (tmp_path / stray).write_text("not an image")
    job["models"][0]["classes"] = NAMES
    expected = results_of(job, tmp_path / "from-npz")
    for path in ("classes", "list.csv", "flat"):
        job["images"]["path"] = tmp_path / path
        rows = results_of(job, tmp_path / f"from-{path}")
        assert set(rows["label_source"]) == {"predicted" if path == "flat" else "given"}
        assert_same_rows(rows, expected, ignoring=("image", "dataset", "label_source"))


@pytest.mark.parametrize(
    "text",
    [
        "\ufefffile,label\r\nsub/a.png,3\r\n",
        "My images;\n;\nFile;Label\nsub\\a.png;3\n;\n",
        'label\t file \tnote\n3\t"./sub/a.png"\t\n',
    ],
)
def test_manifests_as_spreadsheets_save_them(tmp_path, text):
    (tmp_path / "list.csv").write_bytes(text.encode())
    assert [(each.name, each.label) for each in open_images(tmp_path / "list.csv").entries] == [("sub/a.png", "3")]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("name,label\na.png,1", "column named 'file'"),
        ("file,class\na.png,1", "none named 'label'"),
        ("file,label\na.png,", "line 2 has no label"),
        ("file,label\na,b.png,1", "line 2 has more values"),
        ("file,label\n", "lists no images"),
    ],
)
def test_a_bad_manifest_is_refused_with_the_cause(tmp_path, text, message):
    (tmp_path / "list.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        open_images(tmp_path / "list.csv")


def test_a_manifest_finds_files_as_windows_and_macos_do(tmp_path):
    save_picture(tmp_path / "Sub/cafe\u0301.PNG", toy_images(1)[0])
    (tmp_path / "list.csv").write_text("file\nsub\\CAF\u00c9.png")
    np.testing.assert_array_equal(open_images(tmp_path / "list.csv").load(0), toy_images(1)[0])
    save_picture(tmp_path / "Sub/cafe\u0301.png", toy_images(1)[0])
    with pytest.raises(InputError, match="could mean"):
        open_images(tmp_path / "list.csv")


@pytest.mark.filterwarnings("ignore:Image size")
def test_links_odd_names_and_dangerous_files_each_have_their_outcome(job, out, tmp_path):
    folder, images = tmp_path / "flat", toy_images(3)
    save_picture(tmp_path / "elsewhere.png", images[0])
    save_picture(folder / os.fsdecode(b"caf\xe9.png"), images[1])
    save_picture(folder / "=1+1'; --.png", images[2])
    (folder / "link.png").symlink_to(tmp_path / "elsewhere.png")
    (folder / "loop").symlink_to(folder)
    (folder / "dangling.png").symlink_to(tmp_path / "absent.png")
    (folder / "script.jpg").write_text("%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 12 12\n")
    (folder / "huge.pgm").write_text("P5 20000 20000 255\n")
    job["images"]["path"] = folder
    store = run(job, out).store
    assert store.results.collect()["image"].to_list() == ["=1+1'; --.png", "caf\\xe9.png", "link.png"]
    errors = dict(store.errors.select("image", "message").collect().iter_rows())
    assert "No such file" in errors["dangling.png"] and "cannot identify" in errors["script.jpg"]
    assert "the limit is 250,000,000" in errors["huge.pgm"]


def test_a_manifest_gives_targets(job, out, tmp_path):
    images = toy_images(2)
    labels = labels_by(images).tolist()
    for row in range(2):
        save_picture(tmp_path / f"{row}.png", images[row])
    (tmp_path / "list.csv").write_text(
        f"file,label,target\n0.png,{labels[0]}.0,{labels[0]}\n1.png,{labels[1]},{labels[1] ^ 1}"
    )
    job["images"]["path"], job["attacks"][0]["target"] = tmp_path / "list.csv", "manifest"
    rows = results_of(job, out).select("target", "status").rows()
    assert sorted(rows) == sorted([(labels[0], "is_target"), (labels[1] ^ 1, "ok")])


def test_arrays_of_any_usual_form_give_the_same_picture(tmp_path):
    images = toy_images(2)
    for form in (images.transpose(0, 3, 1, 2), images / 255, np.float32(images), np.int64(images)):
        np.savez(tmp_path / "a.npz", images=form)
        np.testing.assert_array_equal(open_images(tmp_path / "a.npz").load(1), images[1])
    np.savez(tmp_path / "a.npz", images=images / 127 - 1)
    with pytest.raises(InputError, match="without normalisation"):
        open_images(tmp_path / "a.npz")


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_png_files_of_every_depth_decode_as_torchvision_decodes_them(data):
    files = sorted((data / "formats/png").glob("*.png"))
    assert len(files) >= 15
    for file in files:
        if file.stem in ("basn0g01", "basn0g02", "basn0g04"):
            expected = np.asarray(Image.open(file).convert("RGB"))
            assert (expected.min(), expected.max() > 200) == (0, True)
        else:
            decoded = torchvision.io.decode_image(file, "RGB")
            expected = decoded.permute(1, 2, 0).numpy() / (257 if decoded.dtype == torch.uint16 else 1)
        np.testing.assert_allclose(np.asarray(pixels.decode(file)), expected, atol=1, err_msg=file.name)


@pytest.mark.parametrize(
    ("awkward", "plain"),
    [
        ("exif/Portrait_3.jpg", "exif/Portrait_1.jpg"),
        ("exif/Portrait_6.jpg", "exif/Portrait_1.jpg"),
        ("jpeg/skater-progressive.jpg", "jpeg/skater.jpg"),
        ("jpeg/tree-cmyk.jpg", "jpeg/tree-rgb.jpg"),
    ],
)
def test_awkward_jpeg_files_show_the_same_picture_as_plain_ones(data, awkward, plain):
    first, second = (
        pixels.prepare(pixels.decode(data / "formats" / name), (3, 64, 64), "crop") for name in (awkward, plain)
    )
    assert np.corrcoef(first.ravel(), second.ravel())[0, 1] > 0.95


@given(st.integers(8, 90), st.integers(8, 90), st.integers(4, 40))
def test_cropping_matches_torchvision(height, width, size):
    picture = Image.fromarray(np.random.default_rng(0).integers(0, 256, (height, width, 3), dtype=np.uint8))
    expected = transforms.CenterCrop(size)(transforms.Resize(size)(picture))
    np.testing.assert_array_equal(pixels.prepare(picture, (3, size, size), "crop").transpose(1, 2, 0), expected)


def test_labels_resolve_against_the_models_classes():
    classes = Classes(1000, dataset_classes("imagenet-1k"))
    assert [classes.index(each) for each in ("n02951358", "canoe", "CANOE", "472", "472.0", "4.720e+02")] == [472] * 6
    assert classes.index("gazelle_hound") == classes.index("Saluki") == 176
    with pytest.raises(InputError, match="ambiguous; use its index, 134 or 517"):
        classes.index("crane")
    with pytest.raises(InputError, match="the nearest is 'canoe'"):
        classes.index("canoo")


def test_duplicates_are_one_cell_and_a_broken_file_fails_alone(job, out, tmp_path):
    images = toy_images(2)
    for name, image in (("b.png", images[0]), ("a.png", images[0]), ("c.png", images[1])):
        save_picture(tmp_path / "flat" / name, image)
    (tmp_path / "flat/d.jpg").write_text("<html>")
    job["images"]["path"] = tmp_path / "flat"
    summary = run(job, out)
    assert summary.store.results.collect()["image"].to_list() == ["a.png", "c.png"]
    assert summary.failed == 1 and summary.store.errors.collect()["image"].to_list() == ["d.jpg"]
    assert plan_job(Study(load_job(job)), out).grid.selection.merged == 1


def test_selection_is_balanced_correct_and_grows_by_extension(job, out, tmp_path):
    images = toy_images(300)
    labels = labels_by(images)
    labels[::3] = (labels[::3] + 1) % 5
    np.savez(job["images"]["path"], images=images, labels=labels)
    job["models"][0]["args"] = {"scale": 10}
    job["images"] |= {"select": "correct-on-all", "count": 10, "min_confidence": 0.4}
    small = results_of(job, out)
    assert small["label"].value_counts()["count"].to_list() == [2] * 5
    assert (small["clean_predicted"] == small["label"]).all()
    job["images"]["count"] = 15
    summary = run(job, out)
    assert (summary.already_done, summary.computed) == (10, 5)
    assert len(scan(summary.store.layout, "predictions").collect()) < 100
