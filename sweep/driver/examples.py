"""A few images as each preprocessor leaves them, so that a report can show them without running a defense."""

import polars as pl
import torch

from sweep.images.packing import pack_image
from sweep.planning.grid import Grid
from sweep.planning.study import Study
from sweep.store.parts import scan
from sweep.store.stored_images import image_ids, read_images
from sweep.store.writer import Writer


def keep_defended_examples(study: Study, grid: Grid, writer: Writer) -> None:
    """Stores the first success of each model and attack as each preprocessor leaves it."""
    judged = scan(writer.layout, "results").select("task_id", "success")
    cells = (
        grid.cells.lazy().filter(pl.col("derived_model_id").is_null()).join(judged, "task_id", maintain_order="left")
    )
    first = cells.filter("success", defense="none").unique(["model", "attack"], keep="first", maintain_order=True)
    wanted = cells.filter(pl.col("defense") != "none").join(first, "attack_id", "semi").unique("task_id")
    new = wanted.join(image_ids(writer.layout, "defended_images").lazy(), "task_id", "anti")
    by_attack = new.select("attack_id", "task_id", "defense_index").collect().rows_by_key("attack_id")
    for attack_id, image in read_images(writer.layout, "adversarial_images", by_attack):
        for task_id, choice in by_attack[attack_id]:
            defended = study.job.defenses[choice].defense.apply(torch.from_numpy(image).permute(2, 0, 1)[None] / 255)
            levels = defended[0].mul(255).round().byte().numpy()
            writer.add({"defended_images": [{"task_id": task_id, **pack_image(levels)}]})
