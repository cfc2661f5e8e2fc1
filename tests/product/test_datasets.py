"""Public datasets in the layouts that they are published in."""

import io
import json
import os
import pickle
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torchvision
from PIL import Image

from sweep import InputError
from sweep.images.layouts import open_images
from sweep.models.classes import Classes, dataset_classes
from sweep.planning.labels import resolve_labels
from tests.product.jobs import assert_same_rows, labels_by, results_of, save_picture, toy_images

PLANES = np.random.default_rng(0).integers(0, 256, (8, 3072), dtype=np.uint8)
PICTURES = PLANES.reshape(8, 3, 32, 32).transpose(0, 2, 3, 1)
IMAGENET = Classes(1000, dataset_classes("imagenet-1k"))


def contents(source):
    return [entry.label for entry in source.entries], np.stack([source.load(row) for row in range(len(source.entries))])


def python_batch(rows, key="labels"):
    batch = {"data": PLANES[rows], key: [9 - row for row in rows], "coarse_labels": [0] * len(rows)}
    # As Python 2 and the NumPy of that time wrote them.
    return pickle.dumps(batch, protocol=2).replace(b"numpy._core", b"numpy.core")


def binary_batch(rows, prefix=b""):
    return b"".join(prefix + bytes([9 - row]) + PLANES[row].tobytes() for row in rows)


CIFARS = {
    "cifar-10-batches-py": {
        "test_batch": python_batch([0, 1, 2]),
        **{f"data_batch_{number}": python_batch([2 + number]) for number in range(1, 6)},
        "batches.meta": pickle.dumps({"label_names": list("abcdefghij")}),
    },
    "cifar-100-python": {
        "test": python_batch([0, 1, 2], "fine_labels"),
        "train": python_batch([3, 4, 5, 6, 7], "fine_labels"),
        "meta": pickle.dumps({"fine_label_names": list("abcdefghij")}),
    },
    "cifar-10-batches-bin": {
        "test_batch.bin": binary_batch([0, 1, 2]),
        **{f"data_batch_{number}.bin": binary_batch([2 + number]) for number in range(1, 6)},
        "batches.meta.txt": b"",
    },
    "cifar-100-binary": {
        "test.bin": binary_batch([0, 1, 2], b"\x13"),
        "train.bin": binary_batch([3, 4, 5, 6, 7], b"\x13"),
        "fine_label_names.txt": b"",
    },
}


def unpacked(root, name):
    (root / name).mkdir(parents=True)
    for file, content in CIFARS[name].items():
        (root / name / file).write_bytes(content)
    return root / name


@pytest.mark.parametrize("name", CIFARS)
def test_cifar_packed_unpacked_and_under_torchvisions_root(tmp_path, name):
    folder = unpacked(tmp_path, name)
    with tarfile.open(tmp_path / "cifar-10x.tar.gz", "w:gz") as archive:
        archive.add(folder, name)
    for path in (tmp_path, folder, tmp_path / "cifar-10x.tar.gz"):
        for split, rows in ((None, [0, 1, 2]), ("train", [3, 4, 5, 6, 7])):
            labels, images = contents(open_images(path, split=split))
            assert labels == [9 - row for row in rows]
            np.testing.assert_array_equal(images, PICTURES[rows])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("name", "kind"), [("cifar-10-batches-py", "CIFAR10"), ("cifar-100-python", "CIFAR100")])
def test_cifar_reads_as_torchvision_reads_it(tmp_path, monkeypatch, name, kind):
    unpacked(tmp_path, name)
    monkeypatch.setattr("torchvision.datasets.cifar.check_integrity", lambda *_: True)
    theirs, (labels, images) = (
        getattr(torchvision.datasets, kind)(tmp_path),
        contents(open_images(tmp_path, split="train")),
    )
    assert labels == theirs.targets
    np.testing.assert_array_equal(images, theirs.data)


def test_a_cifar_that_is_ambiguous_cut_short_or_holds_code_is_refused(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    folder = unpacked(tmp_path, "cifar-10-batches-py")
    unpacked(tmp_path, "cifar-100-python")
    with pytest.raises(InputError, match="give the path of one"):
        open_images(tmp_path)
    for content, message in ((pickle.dumps(Trap()), "never run"), (python_batch([0])[:999], "cut short")):
        (folder / "test_batch").write_bytes(content)
        with pytest.raises(InputError, match=message):
            open_images(folder)
    assert not (tmp_path / "ran").exists()


def test_imagenet_in_each_of_its_layouts(tmp_path):
    wnids, indices = ["n01440764", "n02951358", "n15075141"], [0, 472, 999]
    solution = "ImageId,PredictionString\n"
    for row, (wnid, index) in enumerate(zip(wnids, indices, strict=True)):
        name = f"ILSVRC2012_val_0000000{row}"
        solution += f"{name},{wnid} 85 1 499 272 {wnid} 1 2 3 4 \n"
        for folder in (f"folders/{wnid}", "flat", "kaggle/ILSVRC/Data/CLS-LOC/val", "apart", f"v2/{index}"):
            save_picture(tmp_path / folder / f"{name}.JPEG", PICTURES[row])
    for folder in ("flat", "kaggle"):
        (tmp_path / folder / "LOC_val_solution.csv").write_text(solution)
    sources = [
        open_images(tmp_path / path) for path in ("folders", "flat", "kaggle", "flat/LOC_val_solution.csv", "v2")
    ]
    for source in [*sources, open_images(tmp_path / "apart", tmp_path / "flat/LOC_val_solution.csv")]:
        assert resolve_labels(source, IMAGENET, ())[0].tolist() == indices
        np.testing.assert_array_equal(contents(source)[1], PICTURES[:3])


def test_the_nips_2017_set_counts_from_one(tmp_path):
    header = "ImageId,URL,x1,y1,x2,y2,TrueLabel,TargetClass,OriginalLandingURL,License,Author,AuthorProfileURL\n"
    save_picture(tmp_path / "images/0c7a.png", PICTURES[0])
    (tmp_path / "images.csv").write_text(header + '0c7a,u,0,0,1,1,306,1000,u,l,"Doe, J",u\n')
    (entry,) = open_images(tmp_path).entries
    assert (entry.name, entry.label, entry.target) == ("images/0c7a.png", 305, 999)
    (tmp_path / "images.csv").write_text(header + "0c7a,u,0,0,1,1,0,5,u,l,a,u\n")
    with pytest.raises(InputError, match=r"line 2: .* from 1 to 1000"):
        open_images(tmp_path)


def write_shard(path, images, labels, names, columns=("image", "label")):
    def encoded(image):
        file = io.BytesIO()
        Image.fromarray(image).save(file, "PNG")
        return {"bytes": file.getvalue(), "path": None}

    features = {columns[0]: {"_type": "Image"}, columns[1]: {"names": names, "_type": "ClassLabel"}}
    table = pa.table(dict(zip(columns, (list(map(encoded, images)), labels), strict=True)))
    path.parent.mkdir(exist_ok=True)
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    pq.write_table(table.replace_schema_metadata(metadata), path, row_group_size=2)


def test_parquet_shards_give_the_rows_that_the_same_arrays_do(job, out, tmp_path):
    images, names = toy_images(6), ["zebra", "ant", "mole", "bee", "cat"]
    job["models"][0]["classes"] = names
    expected = results_of(job, tmp_path / "from-npz")
    # The set lists its classes in another order than the model.
    labels = 4 - labels_by(images)
    for number, rows in enumerate((slice(3), slice(3, 6))):
        path = tmp_path / f"set/test-0000{number}-of-00002.parquet"
        write_shard(path, images[rows], labels[rows], names[::-1], ("img", "fine_label"))
    write_shard(tmp_path / "set/train-00000-of-00001.parquet", images[:1], [-1], names)
    with pytest.raises(InputError, match="splits test, train"):
        open_images(tmp_path / "set")
    assert open_images(tmp_path / "set/train-00000-of-00001.parquet").entries[0].label is None
    job["images"] = {"path": tmp_path / "set", "split": "test"}
    assert_same_rows(results_of(job, out), expected, ignoring=("dataset",))


def test_a_published_class_list_may_spell_a_few_names_its_own_way(tmp_path):
    names = [aliases[-2] for aliases in dataset_classes("imagenet-1k")]
    names[517] = "crane2"
    write_shard(tmp_path / "a.parquet", PICTURES[:3], [134, 517, 0], names)
    assert resolve_labels(open_images(tmp_path / "a.parquet"), IMAGENET, ())[0].tolist() == [134, 517, 0]


def test_parquet_shards_with_only_a_number_for_a_name_are_one_split(tmp_path):
    for split, count in (("test", 2), ("train", 1)):
        for number in range(count):
            write_shard(tmp_path / split / f"000{number}.parquet", PICTURES[:3], [0, 1, 0], ["ant", "bee"])
    assert len(open_images(tmp_path / "test").entries) == len(open_images(tmp_path, split="test").entries) == 6
    assert len(open_images(tmp_path, for_training=True).entries) == 3
    with pytest.raises(InputError, match="splits test, train"):
        open_images(tmp_path)
