import os
import shutil
import subprocess
import time

import numpy as np
import pytest

import sweep
from sweep import InputError
from sweep.store.folder import Folder
from sweep.store.mending import open_for_writing
from sweep.store.writer import Writer
from tests.cluster.s3 import outages, s3_server
from tests.cluster.soak import soak
from tests.product.jobs import SWEEP, assert_same_rows, labels_by, results_of, run, toy_images, write_job
from tests.product.test_commands import printed
from tests.product.test_store_faults import replace_a_frozen_driver

pytestmark = pytest.mark.usefixtures("minio")


@pytest.fixture(scope="module")
def bucket():
    if not shutil.which("minio"):
        pytest.skip("needs MinIO's server on PATH")
    with s3_server() as bucket:
        yield bucket


def test_every_command_works_on_s3(job, tmp_path, bucket):
    np.savez(tmp_path / "train.npz", images=toy_images(20, 1), labels=labels_by(toy_images(20, 1)))
    job["train_images"], job["probes"] = {"path": str(tmp_path / "train.npz")}, [{"name": "shuffle"}]
    job["models"][0]["train"] = {"epochs": 1, "rate": 1e-5}
    path = write_job(job, tmp_path / "study.toml")
    out = f"{bucket}/my study/é+1/"
    assert "done: 0" in printed("plan", path, "--out", out)
    assert "6 of 6 cells done, 6 in this run" in printed("run", path, "--out", out, "--workers", 0)
    assert "done: 6\n  to do: 0" in printed("plan", path, "--out", out)
    assert "No run is live.\n6 of 6 cells done" in printed("status", out)
    assert printed("query", out, "SELECT COUNT(*) AS n FROM results", "--format", "csv") == "n\n6\n"
    assert printed("report", out).strip() == f"{out}report/index.html"
    assert b"Accuracy, clean and under attack" in Folder(out).read("report/index.html")
    (
        printed("export", out, "--to", tmp_path / "files"),
        printed("export", out, "--to", tmp_path / "files", "--weights"),
    )
    assert sorted(file.suffix for file in (tmp_path / "files").iterdir()) == [".csv", *[".png"] * 6, ".safetensors"]
    assert_same_rows(sweep.open(out).results.collect(), results_of(path, tmp_path / "local"))

    run(path, out, overrides=["images.count=2"])
    assert (
        "Dropped 4 rows" in printed("prune", out, "--yes", "--unasked")
        and len(sweep.open(out).all_results.collect()) == 2
    )
    with Writer(out), pytest.raises(InputError, match="another sweep is writing"):
        run(path, out)
    with pytest.raises(InputError, match="cannot write to s3://absent"):
        run(path, "s3://absent/store")


def test_a_profile_serves_both_reading_and_writing(job, tmp_path, bucket):
    environment = dict(os.environ, AWS_PROFILE="lab", AWS_SHARED_CREDENTIALS_FILE=str(tmp_path / "credentials"))
    keys = [f"{name.lower()} = {environment.pop(name)}" for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")]
    (tmp_path / "credentials").write_text("\n".join(["[lab]", *keys, ""]))
    run(job, out := f"{bucket}/profile")
    # In a process of its own, since the SDK may keep the keys that it first found.
    script = f"""
import sweep
from sweep.store.mending import open_for_writing
with open_for_writing({out!r})[0] as writer:
    writer.add({{"results": [{{"task_id": "new"}}]}})
print(len(sweep.open({out!r}).all_results.collect()))
"""
    assert subprocess.check_output([SWEEP[0], "-c", script], env=environment, text=True) == "7\n"


def test_a_short_outage_is_waited_out(bucket):
    # Arrow makes a client without letting go of the interpreter, which the proxy needs; so none is made meanwhile.
    with outages() as fail_for:
        with open_for_writing(out := f"{bucket}/outage")[0] as writer:
            writer.add({"results": [{"task_id": "kept"}]})
            start = time.time()
            fail_for(1.5)
        store = sweep.open(out)
        fail_for(1.5)
        assert store.all_results.collect()["task_id"].to_list() == ["kept"] and time.time() > start + 3


@pytest.mark.parametrize("frozen_before", ["_put", "move"])
def test_a_replaced_driver_writes_nothing_on_s3(bucket, monkeypatch, frozen_before):
    replace_a_frozen_driver(f"{bucket}/{frozen_before}", monkeypatch, frozen_before)


def test_a_changed_or_deleted_object_is_named_and_mended(job, bucket):
    rows, folder = results_of(job, out := f"{bucket}/damage"), Folder(out)
    layout = run(job, out).store.layout
    images, traces = layout.parts("adversarial_images")[-1], layout.parts("traces")[-1]
    folder.write(images, (content := folder.read(images))[:1500] + bytes(9) + content[1500:])
    folder.delete(traces)
    with pytest.raises(InputError, match=f"{images} is damaged"):
        sweep.open(out).adversarial_image(rows["attack_id"][0])
    with pytest.raises(InputError, match=f"{traces} is missing"):
        sweep.open(out).traces.collect()
    assert_same_rows(results_of(job, out), rows)
    assert len(dict(sweep.open(out).adversarial_images(rows["attack_id"]))) == 6


def test_a_short_soak_on_s3():
    assert set(soak(3, 0, on_s3=True)["kills"]) == {"actor", "driver", "write"}
