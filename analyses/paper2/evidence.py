"""A store's rows as paper 2's analyses use them: with each model's family, depth, parameters and group."""

import polars as pl

from sweep.analyses.inference import estimates
from sweep.analyses.labels import labelled
from sweep.analyses.rates import ATTACKED, UNDEFENDED, without_collapsed
from sweep.analyses.style import series_name
from sweep.store.clean import clean_counts
from sweep.store.reader import Store

TRAITS = "source", "family", "group", "depth", "parameters"
MINIMISES = pl.col("eps").is_null()
USES_GRADIENTS = pl.col("feedback").is_in(["gradients", "transfer"])  # and so has no query count to compare
SPREAD = (
    "As in the paper, points are means over each model's attacked images, failures included. The 95% intervals count "
    "an image once. Where some attacks failed, the share that succeeded stands beside the point."
)
ADD_MINIMISER = 'an attack that minimises its noise: "simba", "hopskipjump" or "boundary"'
ADD_DEPTHS = "two models of one `family` that differ in `depth`"


class Evidence:
    def __init__(self, store: Store) -> None:
        self.store = store
        self.models = pl.concat(
            Store(store.layout.root, job).models.with_columns(job=pl.lit(job)).collect() for job in store.jobs
        )
        traits = self.models.select("job", "model", *TRAITS, "class_count", pixels=pl.col("height") * pl.col("width"))
        rows = labelled(store.results_by_job.collect()).join(traits, ["job", "model"], maintain_order="left")
        self.clean = clean_counts(store)
        self.all_rows = rows.with_columns(series=series_name().str.strip_suffix(", untargeted"))
        # Attacks fail against a collapsed model, which would rank it as the most robust.
        self.rows = without_collapsed(self.all_rows, self.clean)
        self.runs = self.rows.filter(UNDEFENDED, ATTACKED)
        self.series: list[str] = self.rows["series"].unique(maintain_order=True).to_list()

    def class_name(self, model_id: str, index: int) -> str:
        names = self.models.filter(model_id=model_id)["classes"][0]
        return names[index] if len(names) else f"class {index}"


def with_depths(rows: pl.DataFrame, *within: str) -> pl.DataFrame:
    """The models whose family has several depths, in order of depth."""
    known = rows.drop_nulls(["family", "depth"])
    return known.filter(pl.col("depth").n_unique().over("family", *within) > 1).sort("depth", maintain_order=True)


def one_job_a_dataset(rows: pl.DataFrame) -> pl.DataFrame:
    """Jobs select different images, so they are not pooled: each dataset gets the job that covers the most."""
    sizes = rows.group_by("dataset", "job").agg(
        pl.max("pixels", "class_count"), covered=pl.struct("model", "series", "defense").n_unique(), rows=pl.len()
    )
    best = sizes.sort("covered", "rows", "job", descending=[True, True, False]).unique("dataset", keep="first")
    largest_first = best.sort("pixels", "class_count", "dataset", descending=[True, True, False])
    return largest_first.select("dataset", "job").join(rows, ["dataset", "job"], maintain_order="left_right")


def main_dataset(rows: pl.DataFrame) -> pl.DataFrame:
    """The one with the largest images, as the paper shows ImageNet."""
    return one_job_a_dataset(rows).filter(pl.col("job") == pl.col("job").first())


def origin(rows: pl.DataFrame) -> str:
    pairs = rows.select("dataset", "job").unique(maintain_order=True).iter_rows()
    return f"Data: {'; '.join(f'{dataset}, from the job {job}' for dataset, job in pairs)}."


def metrics(runs: pl.DataFrame, *by: str) -> pl.DataFrame:
    """The paper's measures of an attack. As in its code, only the confidence leaves failures out."""
    return estimates(
        runs,
        by,
        noise=pl.col("noise_rate"),
        noise_in_paper_units=pl.col("noise_rate_paper"),
        seconds=pl.col("seconds"),
        queries=pl.col("queries"),
        misclassification_confidence=pl.col("confidence").filter("success"),
    )


def ends_of_families(table: pl.DataFrame, column: str, form: str, *by: str) -> pl.DataFrame:
    """For each dataset and series: the least and the largest change from a family's shallowest model to its deepest."""
    ends = with_depths(table.drop_nulls(column), "dataset", "series", *by).group_by(
        "dataset", "series", *by, "family", maintain_order=True
    )
    pairs = ends.agg(
        pl.min("images"), shallow=pl.first("depth"), deep=pl.last("depth"), a=pl.first(column), b=pl.last(column)
    )
    texts = [
        f"{row['family']} {row['shallow']} has {row['a']:{form}}, {row['deep']} has {row['b']:{form}}"
        for row in pairs.to_dicts()
    ]
    change = pl.col("b") - pl.col("a")
    return (
        pairs.with_columns(text=pl.Series(texts, dtype=pl.String))
        .group_by("dataset", "series", *by, maintain_order=True)
        .agg(pl.min("images"), least=change.min(), largest=change.max(), text=pl.col("text").str.join("; "))
        .with_columns(series=pl.format("{} on {}", "series", "dataset"))
    )
