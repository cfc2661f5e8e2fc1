"""The columns of every table. Polars takes a table's schema from its first file, so columns may only be added."""

from collections.abc import Iterable, Mapping
from typing import Any

import polars as pl

FORMAT_VERSION = 2

_TEXT, _INTEGER, _REAL, _FLAG = pl.String(), pl.Int64(), pl.Float64(), pl.Boolean()
_TIME = pl.Datetime("us", "UTC")


def _columns(*groups: tuple[str, pl.DataType]) -> dict[str, pl.DataType]:
    return {name: kind for names, kind in groups for name in names.split()}


CELL = _columns(
    ("task_id attack_id model model_id dataset image image_id clean_id", _TEXT),
    ("label target seed repeat", _INTEGER),
    ("label_source goal attack feedback attack_params norm", _TEXT),
    ("eps tau", _REAL),
    ("max_queries", _INTEGER),
    ("defense defense_params", _TEXT),
    ("adaptive", _FLAG),
    ("derived_model_id craft_id", _TEXT),
)
# What a job calls a cell. These are not part of its id, so a job's own values replace those that were stored.
NAMES = ("model", "dataset", "image", "label_source", "goal")
_PIXELS = _columns(("channels height width", _INTEGER), ("pixels", pl.Binary()))

TABLES = {
    "models": _columns(
        ("model_id model source family group behaviour weights", _TEXT),
        ("depth parameters channels height width class_count", _INTEGER),
        ("tags classes", pl.List(_TEXT)),
        ("mean std", pl.List(_REAL)),
    ),
    "runs": _columns(("run_id job", _TEXT), ("started", _TIME), ("definition versions hardware", _TEXT)),
    "predictions": _columns(
        ("prediction_id model_id clean_id defense defense_params", _TEXT),
        ("predicted", _INTEGER),
        ("confidence", _REAL),
        ("top5", pl.List(_INTEGER)),
        ("repeatable", _FLAG),
    ),
    # Images come before the rows that point to them, since tables are sealed in this order.
    "clean_images": {"clean_id": _TEXT, **_PIXELS},
    "adversarial_images": {"attack_id": _TEXT, **_PIXELS},
    "defended_images": {"task_id": _TEXT, **_PIXELS},
    "learning_curves": _columns(("training_id", _TEXT), ("epoch", _INTEGER), ("rate loss accuracy seconds", _REAL)),
    "traces": _columns(("attack_id", _TEXT), ("queries", _INTEGER), ("score l2 linf", _REAL), ("met", _FLAG)),
    "results": CELL
    | _columns(
        ("status stop_reason stage", _TEXT),
        ("success", _FLAG),
        ("predicted", _INTEGER),
        ("confidence p_label p_target", _REAL),
        ("clean_predicted queries steps zero_gradients", _INTEGER),
        ("seconds l2 linf noise_rate defended_noise_rate noise_rate_paper", _REAL),
        ("device backend precision", _TEXT),
    ),
    # A probe's views, or those of a baseline. Each probe fills only some of the columns.
    "measurements": _columns(
        ("probe_id probe layer", _TEXT),
        ("part tile draw y x position", _INTEGER),
        ("centre factor value first second", _REAL),
        ("control", _FLAG),
        ("predicted", _INTEGER),
        ("confidence p_label p_target logit_label logit_target", _REAL),
        ("units label_weights target_weights", pl.List(pl.Float32())),
    ),
    "probe_parts": _columns(("probe_id", _TEXT), ("part passes", _INTEGER), ("seconds", _REAL), ("backend", _TEXT)),
    "errors": _columns(("run_id job task_id model image attack defense stage message", _TEXT), ("time", _TIME)),
    # Finished cells that a job has stopped asking for. By these, pruning knows whose rows they were.
    "former_cells": _columns(("job task_id", _TEXT)),
}
IMAGE_TABLES = ("clean_images", "adversarial_images", "defended_images")
# Small tables that describe a job as of its last run, and are kept with its list of cells.
JOB_NOTES = {
    # These are no part of a model's id, so jobs that share a model may differ in them.
    "model_traits": _columns(("model model_id family group", _TEXT), ("depth", _INTEGER)),
    "accuracy": _columns(("dataset model model_id defense defense_params", _TEXT), ("images top1 top5", _INTEGER)),
    "trained_models": _columns(
        ("model model_id defense defense_params training_id settings", _TEXT), ("images", _INTEGER)
    ),
}
# Lists that release 0.1.0 wrote have only the ids, `attack` and NAMES; their other columns read as null.
JOB_CELLS = CELL | _columns(("prediction_id precision_asked attack_label defense_label", _TEXT))
JOB_PROBES = _columns(
    ("probe_id baseline_id attack_id second_attack_id probe probe_params observer observer_id", _TEXT),
    ("target parts baseline_parts", _INTEGER),
)


def frame(table: str, rows: Iterable[Mapping[str, Any]] = ()) -> pl.DataFrame:
    """Makes a frame with the table's schema. A column that a row leaves out is null; `Writer.add` refuses others."""
    rows = list(rows)
    if table == "measurements" and rows:
        return _from_blocks(rows, TABLES[table])
    return pl.DataFrame({name: [row.get(name) for row in rows] for name in TABLES[table]}, schema=TABLES[table])


def _from_blocks(blocks: list[Mapping[str, Any]], schema: dict[str, pl.DataType]) -> pl.DataFrame:
    """Measurements come many rows at a time, as arrays of one length."""
    frames = [pl.DataFrame(dict(block), schema_overrides={name: schema[name] for name in block}) for block in blocks]
    return pl.concat([pl.DataFrame(schema=schema), *frames], how="diagonal", rechunk=True)
