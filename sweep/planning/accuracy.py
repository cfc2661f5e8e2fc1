"""Clean top-1 and top-5 accuracy on the whole set, whatever is selected for attack."""

from typing import Any

import polars as pl

from sweep.defenses.base import NoDefense
from sweep.planning import ids
from sweep.planning.predictions import prediction_ids
from sweep.planning.study import Study


def whole_set(study: Study) -> list[int]:
    """Gives the readable images that no model is trained on, if they are asked for or are all classified anyway."""
    block, dataset = study.job.file.images, study.dataset
    if not dataset.labelled or not (block.accuracy or (block.count is None and block.select == "all")):
        return []
    readable = dataset.readable((dataset.labels[study.axes.models[0].name] >= 0).nonzero()[0].tolist())
    dataset.source.save_digests()
    return [image for image in readable if dataset.contents[image].image_id not in study.axes.trained_on]


def accuracy_rows(study: Study, images: list[int], predictions: pl.LazyFrame) -> list[dict[str, Any]]:
    rows = []
    for model in study.axes.evaluated if images else ():
        keys = ids.text(prediction_ids(model, study.dataset.clean_ids(model, images), NoDefense()))
        answers = pl.LazyFrame({"prediction_id": keys, "label": study.dataset.labels[model.name][images]}).join(
            predictions.filter(model_id=model.id), "prediction_id"
        )
        counts = answers.select(
            images=pl.len(),
            top1=(pl.col("predicted") == pl.col("label")).sum(),
            top5=pl.col("top5").list.contains(pl.col("label")).sum(),
        ).collect()
        if counts["images"].item():
            rows.append({"dataset": study.dataset.name, **study.describe(model), **counts.row(0, named=True)})
    return rows
