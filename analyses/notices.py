"""Facts about a store that qualify its numbers."""

from collections.abc import Iterator

import polars as pl

from sweep.store.reader import Store


def notices(store: Store) -> Iterator[str]:
    """What a reader must know before trusting a number."""
    done = store.all_results.select("task_id").collect().to_series().implode()
    errors = dict(store.errors.group_by("job").len().collect().iter_rows())
    unaided = store.results_by_job.filter(pl.col("attack_params").str.contains('"surrogates":[]', literal=True))
    unaided_models = dict(unaided.group_by("job").agg(pl.col("model").unique().sort()).collect().iter_rows())
    for name, notes in store.jobs.items():
        cells = store.cells.filter(pl.col("job") == name).unique("task_id").collect()
        if missing := (~cells["task_id"].is_in(done)).sum():
            yield (
                f"{name}: {missing:,} of {len(cells):,} cells have no result yet. Attacks that succeed tend to finish "
                "first, so the success rates below may be too high."
            )
        if waiting := len(store.probe_cells.filter(~pl.col("done"), job=name).collect()):
            yield f"{name}: {waiting:,} probe cells are unfinished, and are left out."
        if name in errors:
            yield f"{name}: the last run had {errors[name]:,} errors, which the report lists at its end."
        if (cells["label_source"] == "predicted").any():
            yield (
                f"{name}: the images have no labels, so each model's clean prediction serves as the label. "
                "Accuracy here means agreement with that prediction."
            )
        if name in unaided_models:
            yield (
                f"{name}: against {', '.join(unaided_models[name])}, mga ran with no surrogate other than the target. "
                "It then starts from random signs, and needs more queries than the published attack."
            )
        if notes["merged"]:
            yield f"{name}: {notes['merged']:,} images were merged with others that have the same pixels and label."
        if notes["trained_on"]:
            yield f"{name}: {notes['trained_on']:,} images were left out, because a model is trained on them."
        if notes["count"] and notes["images"] < notes["count"]:
            yield f"{name}: {notes['count']:,} images were asked for, and only {notes['images']:,} qualify."
