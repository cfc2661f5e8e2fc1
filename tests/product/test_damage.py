"""Each kind of stored file is damaged or deleted at random. The long form: `python -m tests.product.test_damage`."""

import argparse
import contextlib
import io
import random
import shutil
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow.parquet as pq
import pytest
import safetensors.numpy
from polars.testing import assert_frame_equal

import sweep
from sweep import InputError
from sweep.store import checksums
from sweep.store.layout import Layout
from sweep.store.mending import open_for_writing
from sweep.store.parts import scan
from sweep.store.stored_images import read_images
from sweep.store.tables import IMAGE_TABLES, TABLES
from sweep.store.writer import Writer
from tests.product.jobs import NETS, labels_by, run, toy_images, write_job
from tests.product.test_store_faults import unpacked

HISTORY = ("runs", "errors", "former_cells")  # which no run can compute again
KINDS = [
    *(f"{table}/*.parquet" for table in TABLES),
    *("journal/*", "jobs/*.parquet", "jobs/*.probes", "weights/*", "store.json", "store-contents.json"),
]


def harm(file, luck):
    content = bytearray(original := file.read_bytes())
    how = luck.choice(["delete", "cut", "flip", "flip", "flip near the end", "zero", "scramble"])
    if how == "delete":
        return file.unlink() or how
    while content == original:
        at = luck.randrange(max(0, len(content) - 600) if "end" in how else 0, len(content))
        length = len(content[at : at + luck.choice([4, 64, 4096])])
        if how == "cut":
            del content[at:]
        elif how.startswith("flip"):
            content[at] ^= 1 << luck.randrange(8)
        else:
            content[at : at + length] = bytes(length) if how == "zero" else luck.randbytes(length)
    file.write_bytes(content)
    return f"{how} at {at}"


class Trial:
    """A store with a trained model, a probe, sealed parts, and rows in its journal that depend on those parts."""

    def __init__(self, folder):
        images, self.out, self.unbroken = toy_images(6), folder / "store", folder / "unbroken"
        np.savez(folder / "toys.npz", images=images, labels=[*labels_by(images)[:5], (labels_by(images)[5] + 1) % 2])
        np.savez(folder / "train.npz", images=toy_images(8, 1), labels=labels_by(toy_images(8, 1)))
        trained = {"backend": "torch", "train": {"epochs": 1, "rate": 1e-5}}
        job = {
            "images": {"path": "toys.npz"},
            "train_images": {"path": "train.npz"},
            "models": [{"name": "toy", "factory": f"{NETS}:convnet", **trained}],
            "attacks": [{"name": "square", "eps": "64/255", "max_queries": 20}],
            "probes": [{"name": "shuffle", "on": "all"}],
            "defenses": [{"name": "median"}],
        }
        run(write_job(job, folder / "study.toml"), self.unbroken)
        self.job = write_job(
            job | {"repeats": 2, "defenses": [{"name": "median"}, {"name": "jpeg"}]}, folder / "study.toml"
        )
        with pytest.MonkeyPatch.context() as patch:
            seal = Writer._seal
            patch.setattr(Writer, "_seal", lambda writer: writer._closing or seal(writer))
            run(self.job, self.unbroken)
        layout = Layout(self.unbroken)
        self.ids = {table: scan(layout, table).collect().to_series() for table in IMAGE_TABLES}
        self.expected = {name: read(self.unbroken) for name, read in self.reads().items()}
        assert layout.entries() and all(len(rows) for name, rows in self.expected.items() if name not in HISTORY)

    def reads(self):
        def images(table):
            def read(out):
                found = read_images(sweep.open(out).layout, table, self.ids[table])
                return pl.DataFrame([(key, repr(each.shape), each.tobytes()) for key, each in found], orient="row")

            return read

        def weights(out):
            tensors = safetensors.numpy.load_file(sweep.open(out).trained_models.collect()["weights"].item())
            return pl.DataFrame([(name, each.tobytes()) for name, each in tensors.items()], orient="row")

        views = ("results", "cells", "shuffle", "predictions")
        return {
            **{table: lambda out, table=table: scan(sweep.open(out).layout, table).collect() for table in TABLES},
            **{f"view {view}": lambda out, view=view: getattr(sweep.open(out), view).collect() for view in views},
            **{f"pixels of {table}": images(table) for table in IMAGE_TABLES},
            "weights": weights,
        }

    def once(self, kind, luck):
        """Gives how the file was harmed, and whether any read named it."""
        shutil.rmtree(self.out, ignore_errors=True)
        shutil.copytree(self.unbroken, self.out)
        files = sorted(self.out.glob(kind))
        (victim,) = luck.choices(files, [file.stat().st_size for file in files])
        how, named = harm(victim, luck), False
        try:
            for name, read in self.reads().items():
                try:
                    rows = read(self.out)
                except InputError as error:
                    assert str(victim) in str(error)
                    named = True
                else:
                    assert_frame_equal(rows, self.expected[name], check_row_order=False, check_exact=True)
            if (Layout(self.out).format() or 0) > 2:
                return how, named  # The marker now tells of a later format, and such a store is rightly left alone.
            assert not run(self.job, self.out).failed
            # Even damage that no read was affected by.
            assert how == "delete" or kind == "store.json" or list(self.out.glob(f"damaged/*{victim.name}*"))
            for name, read in self.reads().items():
                rows, expected = (each.drop("seconds", strict=False) for each in (read(self.out), self.expected[name]))
                if name not in HISTORY:
                    assert_frame_equal(_sorted(rows), _sorted(expected), rel_tol=0, abs_tol=1e-5)
            assert sorted(pq.read_table(self.out / "results")["task_id"].to_pylist()) == sorted(
                self.expected["results"]["task_id"]
            )
        except BaseException as error:
            error.add_note(f"after {victim}: {how}")
            raise
        return how, named


def _sorted(rows):
    return rows.sort(pl.selectors.string(), pl.selectors.integer())


@pytest.fixture(scope="module")
def trial(tmp_path_factory):
    return Trial(tmp_path_factory.mktemp("damage"))


@pytest.mark.parametrize("kind", [kind for kind in KINDS if not kind.startswith(HISTORY[1:])])
def test_a_read_is_right_or_names_the_file_and_one_run_mends_the_store(trial, kind):
    trial.once(kind, random.Random(kind))


def test_pages_have_checksums_for_other_readers_too(trial, tmp_path):
    content = bytearray(
        max((trial.unbroken / "adversarial_images").iterdir(), key=lambda each: each.stat().st_size).read_bytes()
    )
    pixels = pq.read_metadata(io.BytesIO(content)).row_group(0).column(4)
    content[pixels.data_page_offset + pixels.total_compressed_size - 100] ^= 1
    with pytest.raises(OSError, match="CRC"):
        pq.read_table(io.BytesIO(content), page_checksum_verification=True)


def test_a_change_to_any_byte_of_a_file_shows():
    content = checksums.filled_in(b"before " + checksums.BLANK.encode() + b" after")
    assert checksums.is_intact(content)
    for at in range(len(content)):
        assert not checksums.is_intact(content[:at])
        assert not any(
            checksums.is_intact(content[:at] + bytes([content[at] ^ 1 << bit]) + content[at + 1 :]) for bit in range(8)
        )


def test_a_damaged_snapshot_is_not_resumed_from(out):
    luck = random.Random(0)
    snapshots = {f"{number:032x}": luck.randbytes(500) for number in range(80)}
    with open_for_writing(out)[0] as writer:
        for number, (key, snapshot) in enumerate(snapshots.items()):
            writer.save_snapshot(key, snapshot)
            if number % 2:
                writer.flush()
    for file in sorted((out / "snapshots").iterdir())[:30]:
        harm(file, luck)
    with open_for_writing(out)[0] as writer:
        read = [writer.saved_snapshot(key) for key in snapshots]
    assert all(own in (None, given) for own, given in zip(read, snapshots.values(), strict=True))
    assert read[:60].count(None) >= 20 and None not in read[-10:]


@pytest.mark.parametrize("kind", ["results/*", "adversarial_images/*", "journal/*", "jobs/*"])
def test_a_damaged_store_of_format_1_can_be_written_to_again(tmp_path, kind):
    luck = random.Random(kind)
    for number in range(2):
        out = unpacked("format-1", tmp_path / str(number))
        harm(max(out.glob(kind)), luck)
        with open_for_writing(out)[0] as writer:
            stored = scan(writer.layout, "results").filter(status="ok").collect()["attack_id"]
            assert sorted(dict(read_images(writer.layout, "adversarial_images", stored))) == sorted(stored)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--times", type=int, default=210)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name, contextlib.redirect_stderr(io.StringIO()):
        long, luck = Trial(Path(name)), random.Random(arguments.seed)
        outcomes = [long.once(KINDS[number % len(KINDS)], luck) for number in range(arguments.times)]
    print(dict(Counter(how.split()[0] for how, _ in outcomes)), f"named by a read: {sum(each for _, each in outcomes)}")
