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
    won = scan(writer.layout, "results").filter("success", defense="none").select("task_id")
    cells = grid.cells.lazy().filter(pl.col("derived_model_id").is_null())
    first = (
        cells.join(won, "task_id", "semi", maintain_order="left").group_by("model", "attack").agg(pl.first("attack_id"))
    )
    wanted = cells.filter(pl.col("defense") != "none").join(first, "attack_id", "semi").unique("task_id")
    is_wanted = pl.col("task_id").is_in(wanted.select("task_id").collect().to_series().implode())
    judged = scan(writer.layout, "results").filter(is_wanted).select("task_id").collect(engine="streaming")
    new = judged.join(image_ids(writer.layout, "defended_images"), "task_id", "anti")
    by_attack = (
        grid.cells.join(new, "task_id", "semi")
        .unique("task_id")
        .select("attack_id", "task_id", "defense_index")
        .rows_by_key("attack_id")
    )
    for attack_id, image in read_images(writer.layout, "adversarial_images", by_attack):
        for task_id, choice in by_attack[attack_id]:
            defended = study.job.defenses[choice].defense.apply(torch.from_numpy(image).permute(2, 0, 1)[None] / 255)
            levels = defended[0].mul(255).round().byte().numpy()
            writer.add({"defended_images": [{"task_id": task_id, **pack_image(levels)}]})
