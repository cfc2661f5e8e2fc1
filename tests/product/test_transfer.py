"""A transfer attack is crafted once, and judged by every model."""

import numpy as np
import polars as pl
import pytest
import torch
import torchattack

import sweep
from sweep import InputError
from sweep.analyses import transfer_matrix
from sweep.analyses.report import write_report
from sweep.attacks.mi_fgsm import MiFgsm, MiFgsmSettings, _blurring, _resizing
from sweep.cli.jobs import print_figures
from sweep.testing.harness import attack, pictures, runner_for, tasks_for
from tests.product.jobs import NETS, assert_same_rows, results_of, run


@pytest.fixture
def crafts(monkeypatch):
    """Counts the cells that begin the attack."""
    seeds, start = set(), MiFgsm.start

    def counting(self, cells, settings):
        seeds.update((seed, each) for seed, each in zip(cells.seed.tolist(), settings, strict=True))
        return start(self, cells, settings)

    monkeypatch.setattr(MiFgsm, "start", counting)
    return seeds


def model(name, scale):
    return {"name": name, "factory": f"{NETS}:convnet", "args": {"scale": scale}}


def test_more_models_and_defenses_craft_nothing_again(job, out, tmp_path, crafts, capsys):
    job["models"] += [model("second", 2), model("source", 3) | {"helper": True}]
    job["attacks"] = [{"name": "mi_fgsm", "surrogates": [["toy"], ["source"]], "diversity": 0.5}]
    assert len(results_of(job, out)) == 24 and len(crafts) == 12

    crafts.clear()
    job["models"].insert(0, model("third", 4))
    job["defenses"] = [{"name": "jpeg"}]
    rows, store = results_of(job, out), sweep.open(out)
    assert len(rows) == 72 and not crafts and (rows["queries"] == 0).all() and rows["success"].any()
    for _, own in rows.group_by("craft_id"):
        assert len({store.adversarial_image(each).tobytes() for each in own["attack_id"]}) == 1
    assert_same_rows(rows, results_of(job, tmp_path / "at-once"))
    assert run(job, out).computed == 0
    print_figures(store)
    header, _, *lines = capsys.readouterr().out.partition("white-box figure:\n")[2].splitlines()
    own = rows.filter(pl.col("attack_params").str.contains('"toy"'), model="toy", defense="none", status="ok")
    assert header.split()[:3] == ["crafted", "on", "third"]
    assert [word for line in lines[:2] for word in line.split() if "*" in word] == [f"{own['success'].mean():.1%}*"]
    # Failing to transfer is no evidence of robustness.
    assert store.robustness.filter(pl.col("robust") > 0).collect().is_empty()
    weak = run(job | {"attacks": [job["attacks"][0] | {"eps": "1/255"}]}, tmp_path / "weak").store.robustness
    assert set(weak.filter(defense="none").collect()["reason"]) == {"no attack within this bound queried the model"}

    (matrix,) = transfer_matrix.exhibits(store.results_by_job.collect())
    assert len(matrix.table) == 12 and matrix.table["white_box"].sum() == 1
    expected = rows.filter(pl.col("attack_params").str.contains("source"), model="third", defense="none")["success"]
    assert matrix.table.filter(source="source", target_model="third")["successes"].item() == expected.sum()
    assert matrix.shown.filter(pl.col("crafted on") == "source")["third"].item() == f"{expected.mean():.1%}"
    assert "Transfer at L∞ 16/255" in write_report(store).read_text()


def test_an_image_that_the_first_model_gets_wrong_is_crafted_for_the_next(job, out):
    job["models"].insert(0, model("contrary", -10) | {"check_accuracy": False})
    job["attacks"] = [{"name": "mi_fgsm", "surrogates": ["toy"]}]
    rows = results_of(job, out)
    assert set(rows.filter(model="contrary")["status"]) == {"misclassified"}
    assert rows.filter(model="toy")["success"].sum() >= 5


def test_it_needs_surrogates(job, out):
    with pytest.raises(InputError, match="mi_fgsm needs the models to craft on"):
        run(job | {"attacks": [{"name": "mi_fgsm"}]}, out)


def test_it_makes_the_images_that_torchattack_does():
    runner, images = runner_for(), pictures(8)
    tasks = tasks_for(runner, images, MiFgsmSettings(eps=16 / 255, steps=8))
    labels = torch.tensor([task.goal.label for task in tasks])
    theirs = torchattack.MIFGSM(runner.network, eps=16 / 255, steps=8)(torch.from_numpy(images) / 255, labels)
    ours = np.stack([each.adversarial for each in attack("mi_fgsm", runner, tasks)])
    assert (ours == theirs.detach().mul(255).round().numpy()).mean() > 0.97


def test_the_matrices_resize_and_blur_as_torch_does():
    functional, image = torch.nn.functional, torch.rand(1, 1, 40, 40, generator=torch.Generator().manual_seed(0))
    # Of the sides 40 to 43, a scale of 0.3 is 41. Of the 3 spare pixels, 0.7 and 0.4 put 2 above and 1 to the left.
    padded = functional.pad(functional.interpolate(image, 41, mode="bilinear"), (1, 2, 2, 1))
    expected = functional.interpolate(padded, 40, mode="bilinear")
    assert torch.allclose(_resizing(40, 0.3, 0.7) @ image @ _resizing(40, 0.3, 0.4).T, expected, atol=1e-5)
    line = torch.exp(-(torch.linspace(-3, 3, 15) ** 2) / 2)
    expected = functional.conv2d(image, (line[:, None] * line / line.sum() ** 2)[None, None], padding=7)
    assert torch.allclose(_blurring(40, 15) @ image @ _blurring(40, 15).T, expected, atol=1e-5)
