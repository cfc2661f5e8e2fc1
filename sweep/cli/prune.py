"""What `sweep prune` prints."""

from collections.abc import Sequence

import polars as pl

from sweep.store.pruning import Unasked
from sweep.terminal import table


def prune_text(found: Unasked, *, is_done: bool, forget: Sequence[str]) -> str:
    counts = found.counts.select(
        *("job", "model", "attack", "rows"),
        reason=pl.when("replaced").then(pl.lit("replaced by newer rows")).otherwise(pl.lit("not asked for")),
        action=pl.when("dropped").then(pl.lit("dropped" if is_done else "drop")).otherwise(pl.lit("keep")),
    )
    rows, parts = (int(each["dropped"].sum()) for each in (found.rows, found.probe_parts))
    what = f"{rows:,} rows with their images and traces" + (f", and {parts:,} parts of probes" if parts else "")
    lines = [table(counts.columns, counts.iter_rows())] if len(counts) else []
    if rows or parts:
        lines.append(f"Dropped {what}" if is_done else f"Would drop {what}. Add --yes to drop them for good")
    else:
        lines.append("Nothing to drop")
    if any(staying := (len(found.rows) - rows, len(found.probe_parts) - parts)):
        lines.append(
            "{:,} rows and {:,} parts of probes that no job asks for stay; --unasked drops them".format(*staying)
        )
    lines += [f"Forgot the job {name!r}" if is_done else f"Add --yes to forget the job {name!r}" for name in forget]
    return "\n".join(lines)
