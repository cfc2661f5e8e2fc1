"""What `sweep status` prints."""

import time

import polars as pl

from sweep.store import lease
from sweep.store.reader import Store
from sweep.terminal import duration, printable, table

_CAUSES_SHOWN = 10


def status_text(store: Store) -> str:
    state = "No run is live."
    if beat := lease.last_heartbeat(store.layout):
        progress = printable(f"{beat.get('job', 'it')}: {beat.get('progress', 'starting')}")
        if beat["live"]:
            state = f"A run is live on {printable(beat['host'])}. {progress}"
        else:
            state += f" The last one died {duration(time.time() - beat['time'])} ago. {progress}"

    finished, failed = (rows.select("task_id").collect().to_series() for rows in (store.all_results, store.errors))
    cells = store.cells.select("job", "model", "attack", "task_id").unique(["job", "task_id"], maintain_order=True)
    marked = cells.with_columns(
        done=pl.col("task_id").is_in(finished.implode()), failed=pl.col("task_id").is_in(failed.implode())
    ).collect()
    counts = (
        marked.group_by("job", "model", "attack", maintain_order=True)
        .agg(cells=pl.len(), done=pl.sum("done"), failed=pl.sum("failed"))
        .with_columns(remaining=pl.col("cells") - pl.col("done"))
    )
    total = f"{counts['done'].sum():,} of {counts['cells'].sum():,} cells done"
    shown = counts["done"].sum() if len(store.jobs) == 1 else marked.filter("done")["task_id"].n_unique()
    if others := len(finished) - int(shown):
        total += f". No job asks for {others:,} more finished cells, which `sweep prune` lists"
    probes = store.probe_cells.group_by("job", "probe", maintain_order=True).agg(cells=pl.len(), done=pl.sum("done"))
    tables = [table(each.columns, each.iter_rows()) for each in (counts, probes.collect()) if len(each)]
    return "\n".join([state, total, "\n\n".join(tables), *error_lines(store)])


def error_lines(store: Store) -> list[str]:
    # Messages that differ only in a file's name, an id or a number have one cause.
    cause = pl.col("message").str.replace_all(r"""'[^']*'|"[^"]*"|\b[0-9a-f]{16,}\b|\d+""", "")
    by_cause = store.errors.group_by("stage", cause=cause).agg(
        pl.len(),
        example=pl.struct(image=pl.coalesce(pl.format("image {}", "image"), "model"), message="message").first(),
    )
    causes = by_cause.unnest("example").sort("len", "image", descending=[True, False]).collect()
    if causes.is_empty():
        return []
    return [f"Errors: {causes['len'].sum():,}, which the next run tries again. The `errors` table has them all."] + [
        printable(f"  {count:,} in {stage}, such as {image}: {message}")
        for stage, _, count, image, message in causes.head(_CAUSES_SHOWN).iter_rows()
    ]
