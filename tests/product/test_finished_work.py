"""Finished work is never hidden without a word, nor pruned by accident."""

import errno
import os
import shutil

import numpy as np
import pytest
import torch

import sweep
from sweep import InputError
from sweep.attacks import ATTACKS
from sweep.cli.jobs import plan_jobs
from sweep.driver.training import TrainingStage
from sweep.store import pruning
from sweep.store.folder import Folder
from sweep.store.mending import open_for_writing
from tests import nets
from tests.product.jobs import assert_same_rows, files_in, labels_by, results_of, run, toy_images, write_job
from tests.product.test_commands import printed
from tests.product.test_store_faults import job, keys_of  # noqa: F401


@pytest.fixture
def study(job):  # noqa: F811
    return job | {"name": "study"}


def with_weights(job, file, scale):  # noqa: F811
    torch.save(nets.convnet(scale=scale).state_dict(), file)
    return job | {"models": [job["models"][0] | {"weights": str(file)}]}


def count(out):
    return len(sweep.open(out).all_results.collect())


def test_another_file_of_the_same_name_is_refused_while_the_first_exists(study, tmp_path):
    for folder in ("project/cifar", "project/other"):
        (tmp_path / folder).mkdir(parents=True)
    first, out = write_job(study, tmp_path / "project/cifar/job.toml"), tmp_path / "project/runs"
    second = write_job(study | {"seed": 1}, tmp_path / "project/other/job.toml")
    rows = results_of(first, out)
    with pytest.raises(InputError, match=f"already has a job named 'study', from {first}.*a `name` of its own"):
        run(second, out)
    with pytest.raises(InputError, match=f"already has a job named 'study', from {first}"):
        plan_jobs([second], str(out), [], with_estimate=False)
    assert_same_rows(sweep.open(out).results.collect(), rows)

    copy = shutil.copytree(tmp_path / "project", tmp_path / "copy")
    assert run(copy / "cifar/job.toml", copy / "runs").already_done == 6
    (tmp_path / "project/cifar/job.toml").unlink()
    assert run(second, out).left_out == 6


def test_unnamed_jobs_stand_side_by_side_unless_one_repeats_or_extends_another(job, out):  # noqa: F811
    del job["probes"]
    first, second = (job | {"models": [{"name": "mine", "module": nets.convnet(scale=scale)}]} for scale in (1, 2))
    jobs = [first, second, first, second | {"repeats": 2}, job | {"seed": 1}, job | {"seed": 1}]
    assert [sweep.run(each, out, workers=0).job for each in jobs] == ["job", "job-2", "job", "job-2", "job-3", "job-3"]
    assert len(sweep.open(out).results.collect()) == count(out) == 6 + 12 + 6


def test_a_trial_says_what_it_leaves_out_and_only_a_flag_prunes_that(study, out, tmp_path, capsys):
    run(study, out)
    # Its rows are newer and go by the same names, but they are another job's.
    run(with_weights(study | {"name": "other"}, tmp_path / "toy.pt", 2), out)
    assert run(study, out, overrides=["images.count=2"]).left_out == 4
    assert "4 finished cells that this job asked for last time" in capsys.readouterr().err
    assert "No job asks for 4 more finished cells" in printed("status", out)
    keys, text = keys_of(out), printed("prune", out, "--yes")
    assert "study toy square 4 not asked for keep" in " ".join(text.split()) and keys_of(out) == keys
    assert "Would drop 4 rows" in printed("prune", out, "--unasked") and keys_of(out) == keys
    assert "Dropped 4 rows" in printed("prune", out, "--unasked", "--yes")
    run(study, tmp_path / "fresh", overrides=["images.count=2"])
    run(with_weights(study | {"name": "other"}, tmp_path / "toy.pt", 2), tmp_path / "fresh")
    assert keys_of(out) == keys_of(tmp_path / "fresh")


@pytest.mark.parametrize("change", ["weights", "revision", "fit", "killed"])
def test_pruning_drops_the_rows_that_newer_ones_have_replaced(study, out, tmp_path, monkeypatch, change):
    del study["probes"]
    old = study
    run(old, out)
    if change == "revision":
        monkeypatch.setattr(ATTACKS["square"], "revision", 99)
    elif change == "fit":
        study = study | {"images": study["images"] | {"fit": "squash"}}
    else:
        study = with_weights(study, tmp_path / "toy.pt", 2)
    run(study, out)
    assert "study toy square 6 replaced by newer rows drop" in " ".join(printed("prune", out).split())
    assert count(out) == 12
    if change == "killed":
        with monkeypatch.context() as patch, pytest.raises(NameError):
            patch.delattr(pruning, "drop_incomplete")
            pruning.prune(out)
        run(study, out)
    else:
        assert "Dropped 6 rows" in printed("prune", out, "--yes")
    assert keys_of(out) == keys_of(run(study, tmp_path / "fresh").out)


def test_rows_stay_that_are_newer_than_the_jobs_own_or_that_others_need(study, out, tmp_path):
    run(study | {"defenses": [{"name": "median"}]}, out)
    run(with_weights(study, tmp_path / "toy.pt", 2), out)
    # The first rows are replaced, but those that judged their images are not.
    assert not pruning.prune(out).rows["dropped"].any() and count(out) == 18
    run(study, out)
    assert not pruning.prune(out).rows["dropped"].any() and count(out) == 18


@pytest.mark.parametrize("suffix", ["parquet", "probes"])
def test_with_a_list_missing_nothing_is_pruned_until_its_job_runs_or_is_forgotten(study, out, suffix):
    other = study | {"name": "other", "seed": 1}
    layout = run(study, out).store.layout
    (file := (out / layout.job("study")).with_suffix(f".{suffix}")).unlink()
    assert len(results_of(other, out)) == 6
    before = files_in(out)
    with pytest.raises(InputError, match=f"{file} is missing.*'study'"):
        pruning.prune(out, everything=True)
    assert files_in(out) == before
    copy = shutil.copytree(out, out.with_name("copy"))
    assert run(study, out).computed == 0 and pruning.prune(out, everything=True).rows.is_empty()

    assert "Forgot the job 'study'" in printed("prune", copy, "--forget", "study", "--yes") and count(copy) == 12
    assert "Dropped 6 rows" in printed("prune", copy, "--unasked", "--yes") and list(sweep.open(copy).jobs) == ["other"]


def test_the_samples_of_a_first_run_that_died_in_training_are_not_pruned(study, out, tmp_path, monkeypatch):
    np.savez(tmp_path / "train.npz", images=toy_images(8, 1), labels=labels_by(toy_images(8, 1)))
    study["train_images"] = {"path": str(tmp_path / "train.npz")}
    study["defenses"] = [{"name": "adversarial_training", "form": "samples", "epochs": 1}]
    monkeypatch.delattr(TrainingStage, "_task")
    with pytest.raises(AttributeError):
        run(study, out)
    with pytest.raises(InputError, match="'study' has no list of its cells"):
        pruning.prune(out, everything=True)
    assert count(out) == 8


@pytest.mark.parametrize("is_killed", [False, True])
def test_pruning_frees_a_disk_that_is_full_to_the_last_byte(study, out, monkeypatch, is_killed):
    """The part of images that it must write anew is larger than the reserve."""
    np.savez(study["images"]["path"], images=np.random.default_rng(0).integers(0, 256, (20, 64, 64, 3), np.uint8))
    study["models"][0]["factory"] = study["models"][0]["factory"].replace("convnet", "Ramp")
    study |= {"attacks": [{"name": "square", "max_queries": 2}], "probes": []}
    run(study, out)
    rows, put = results_of(study, out, overrides=["images.count=18"]), Folder._put

    def used():
        return sum(map(len, files_in(out).values()))

    def within_capacity(folder, path, content, durable):
        if folder.root == out and used() + len(content) > capacity:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        if is_killed and not (out / largest).exists():
            raise KeyboardInterrupt
        put(folder, path, content, durable)

    capacity, largest = used(), sweep.open(out).layout.parts("adversarial_images")[-1]
    with monkeypatch.context() as patch:
        patch.setattr(Folder, "_put", within_capacity)
        with pytest.raises(InputError, match="No space left"):
            run(study, out)
        if is_killed:
            with pytest.raises(KeyboardInterrupt):
                pruning.prune(out, everything=True)
        else:
            pruning.prune(out, everything=True)
            assert used() < capacity - 40_000
    open_for_writing(out)[0].close()
    assert_same_rows(sweep.open(out).all_results.collect(), rows)
    assert len(dict(sweep.open(out).adversarial_images(rows["attack_id"]))) == 18
