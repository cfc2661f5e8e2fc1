"""Data flows one way: between packages, from planning to the driver, and into the store's own columns."""

import ast
from pathlib import Path

import pytest

from sweep.job.load import load_job
from sweep.planning.grid import plan_grid
from sweep.planning.predictions import Predictions
from sweep.planning.selection import Selector
from sweep.planning.study import Study
from sweep.store.writer import Writer

ROOT = Path(__file__).parents[2]
BASICS = {"errors", "cache", "paper2", "search_path", "settings", "terminal", "text_files", "versions"}
# Each may import those named for it, and the basics. A package stands below all that it names, so there is no cycle.
MAY_IMPORT = {
    "kernels": "",
    "images": "",
    "store": "images",
    "analyses": "images store",
    "training": "images",
    "models": "images kernels",
    "attacks": "kernels",
    "defenses": "images kernels training",
    "probes": "images kernels models",
    "engine": "attacks defenses images kernels probes training",
    "methods": "attacks defenses kernels probes",
    "plugins": "attacks defenses models probes",
    "testing": "attacks engine images kernels plugins",
    "job": "attacks defenses images models plugins probes store training",
    "planning": "attacks defenses engine images job kernels models probes store training",
    "driver": "analyses attacks defenses engine images job kernels models planning store",
    "evaluation": "analyses attacks job store",
    "cli": "analyses attacks defenses driver evaluation job kernels models planning probes store training",
}


def imported_by(name):
    places = ROOT / name, ROOT / "sweep" / name
    files = [*(file for place in places for file in place.rglob("*.py")), *(ROOT / "sweep").glob(f"{name}.py")]
    found = set()
    for node in (node for file in files for node in ast.walk(ast.parse(file.read_bytes()))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            base = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            found |= {path.split(".")[1] for each in node.names if (path := base + each.name).startswith("sweep.")}
    return found - {name}


def test_packages_import_only_those_that_they_may():
    present = {file.relative_to(ROOT / "sweep").parts[0].removesuffix(".py") for file in ROOT.glob("sweep/**/*.py")}
    assert present - {"__init__", "__main__"} <= BASICS | MAY_IMPORT.keys()
    assert not imported_by("kernels")
    for name in BASICS:
        assert imported_by(name) <= {"errors"}, name
    for position, (name, allowed) in enumerate(MAY_IMPORT.items()):
        assert set(allowed.split()) <= set(list(MAY_IMPORT)[:position]), name
        assert imported_by(name) - BASICS <= set(allowed.split()), name


def test_planning_asks_for_the_predictions_that_it_lacks(job):
    job["images"] |= {"select": "correct-on-all", "count": 2}
    axes, predictions = Study(load_job(job)).axes, Predictions()
    selector, labels = Selector(axes), axes.dataset.labels["toy"]

    def answered(requests, wrong=None):
        for request in requests:
            predicted = labels[request.image] + (request is wrong)
            predictions.known |= dict.fromkeys(request.defenses, (predicted, 1.0))
        return plan_grid(axes, selector.select(predictions), predictions)

    first = answered([])
    assert len(first.lacking) == len(first.cells) == 2 and not predictions.known
    second = answered(first.lacking, wrong=first.lacking[0])
    assert len(second.lacking) == 1
    last = answered(second.lacking)
    assert not last.lacking and set(last.cells["image_index"]) == {first.lacking[1].image, second.lacking[0].image}


def test_a_misspelt_column_is_an_error(out):
    with Writer(out) as writer, pytest.raises(KeyError, match="results has no column 'sucess'"):
        writer.add({"results": [{"task_id": "a"}, {"task_id": "b", "sucess": True}]})
