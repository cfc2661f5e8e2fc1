"""Each warning fires on a case that deserves it, and none on a sound evaluation."""

import numpy as np
import pytest

from sweep.analyses.cautions import cautions
from sweep.analyses.report import write_report
from tests.product.jobs import NETS, run, toy_images, write_job
from tests.product.made_up import cell, fooled, store_of
from tests.product.test_commands import printed

TRICKS = """
import torch
from sweep.methods import Defense
from sweep.testing.nets import Spy, convnet

class Masked(Spy):
    def __init__(self, slope):
        super().__init__(convnet())
        self.slope = slope

    def forward(self, images):
        return self.network(images.detach() + self.slope * (images - images.detach()))

class Noisy(Defense):
    def apply(self, images):
        return (images + torch.randn_like(images) / 10).clamp(0, 1)

class Narrow(Spy):
    '''Wrong only in a narrow band of brightness, which a long step jumps over.'''
    def __init__(self):
        super().__init__(None)

    def forward(self, images):
        offset = images.mean(dim=(1, 2, 3)) * 255 % 32
        return torch.stack([torch.ones_like(offset), 2 - (offset - 4).abs() / 2], dim=1)
"""


@pytest.fixture
def warnings_of(job, out, tmp_path):
    (tmp_path / "tricks.py").write_text(TRICKS)
    np.savez(job["images"]["path"], images=toy_images(16))

    def found(model=None, **changes):
        models = [{"name": "toy", "factory": f"{tmp_path}/tricks.py:{model[0]}", "args": model[1]}] if model else None
        summary = run(job | {"models": models or job["models"]} | changes, out)
        assert not summary.failed
        return list(cautions(summary.store))

    return found


BOTH = [{"name": "bim", "eps": "32/255"}, {"name": "square", "eps": "32/255", "max_queries": 600}]


def test_a_sound_evaluation_has_none(warnings_of):
    attacks = [each | {"eps": ["24/255", "48/255"]} for each in BOTH]
    assert warnings_of(attacks=attacks, defenses=[{"name": "bit_squeeze", "bits": 7, "adaptive": [False, True]}]) == []


def test_misleading_gradients_lose_to_a_black_box(warnings_of):
    (only,) = warnings_of(("Masked", {"slope": -1}), attacks=BOTH)
    assert "at L∞ 32/255, black-box attacks break" in only


def test_vanishing_gradients(warnings_of):
    (only,) = warnings_of(("Masked", {"slope": 0}), attacks=[{"name": "pgd", "eps": "1/255"}])
    assert "the gradient of toy was zero in 1" in only


def test_success_that_falls_with_eps(warnings_of):
    flat = np.broadcast_to(np.arange(7, dtype=np.uint8).reshape(-1, 1, 1, 1) * 32 + 1, (7, 4, 4, 3))
    attacks = [{"name": "bim", "eps": ["3/255", "12/255"], "steps": 1}]
    (only,) = warnings_of(("Narrow", {}), images={"array": flat}, attacks=attacks)
    assert "bim against toy does worse at L∞ 12/255 than at L∞ 3/255, on 7 images" in only


def test_success_that_is_still_rising(warnings_of):
    (only,) = warnings_of(
        images={"array": toy_images(60)}, attacks=[{"name": "ea", "eps": "32/255", "max_queries": 600}]
    )
    assert "was still gaining when its budget ended" in only


def test_warnings_compare_only_within_a_norm(out):
    def eight(**facts):
        return [cell(image, **facts, **(fooled(image) if facts.get("success") is None else {})) for image in range(8)]

    def warned(name, *cells):
        return list(cautions(store_of(out / name, job=[row for each in cells for row in each])))

    square = {"attack": "square", "feedback": "scores"}
    assert warned("apart", eight(norm="l2", eps=0.5, success=False), eight(eps=0.5, **square), eight()) == []
    (only,) = warned("black", eight(norm="l2", eps=0.5, success=False), eight(norm="l2", eps=0.5, **square))
    assert "at L2 0.5, black-box attacks break 8" in only
    (only,) = warned("falls", eight(norm="l2", eps=0.501, success=False), eight(norm="l2", eps=0.5))
    assert "worse at L2 0.501 than at L2 0.5," in only


@pytest.mark.parametrize(
    ("stage", "stop", "expected"),
    [
        ("apgd-t", "steps", []),
        ("square", "steps", ["by random search in 4"]),
        ("apgd-t", "max_queries", ["was zero", "still gaining"]),
    ],
)
def test_an_ensemble_is_warned_of_by_its_stages_and_its_budget(out, stage, stop, expected):
    won = [cell(image, attack="cascade", stage=stage, stop_reason="goal", **fooled(image)) for image in range(4)]
    left = [cell(image, attack="cascade", stop_reason=stop, zero_gradients=3) for image in range(4, 8)]
    found = list(cautions(store_of(out, job=won + left)))
    assert all(words in each for words, each in zip(expected, found, strict=True))


def test_too_few_images(warnings_of):
    models = [{"name": f"toy {seed}", "factory": f"{NETS}:convnet", "args": {"seed": seed}} for seed in range(3)]
    (only,) = warnings_of(models=models, images={"array": toy_images(5)}, attacks=[{"name": "bim", "eps": "1/255"}])
    assert "rests on the 5 images that were attacked on both, and could be chance" in only


def test_changing_answers(warnings_of, tmp_path):
    defenses = [{"name": "noisy", "factory": f"{tmp_path}/tricks.py:Noisy", "adaptive": True}]
    assert any("toy with noisy answers the same image differently" in each for each in warnings_of(defenses=defenses))


def test_an_oblivious_test_is_warned_of_after_the_run_and_at_the_top_of_the_report(job, out, tmp_path):
    job["defenses"] = [{"name": "bit_squeeze", "bits": 7}]
    said = printed("run", write_job(job, tmp_path / "job.toml"), "--out", out, "--workers", 0)
    assert said.count("warning: ") == 1 and "warning: job: no attack knew of bit_squeeze bits=7" in said
    page = write_report(run(job, out).store).read_text()
    assert page.index("no attack knew of") < page.index("<h2>")
