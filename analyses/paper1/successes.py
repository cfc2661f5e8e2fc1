"""Section 2: the class pairs, the successes, and the galleries. Tables 1 and A1, Figures A1 to A4."""

import polars as pl
from matplotlib.figure import Figure

from sweep.analyses.exhibit import Exhibit
from sweep.analyses.findings import Findings, Missing
from sweep.analyses.paper1 import published
from sweep.analyses.paper1.evidence import COMBINATION, EXAMPLE_RULE, Evidence, examples
from sweep.analyses.pictures import Picture, mosaic, pictures
from sweep.analyses.style import WIDTH

_MOST_PAIRS, _MOST_ANCESTORS, _MOST_COLUMNS = 20, 100, 6


def findings(evidence: Evidence) -> Findings:
    targeted = evidence.runs.filter(pl.col("target").is_not_null())
    if len(targeted):
        yield _pairs(evidence, targeted)
        yield _counts(evidence, targeted)
    else:
        yield Missing("Tables 1 and A1: class pairs and successes", "Give an attack a `target`.")
    attacked, convenient = evidence.runs.filter(status="ok"), evidence.convenient
    if len(attacked):
        yield _ancestors(evidence, attacked, "figure_a1", "Figure A1. The attacked images", "")
    if convenient.is_empty():
        advice = "They need a model and image on which every attack succeeded: raise a budget, or lower `tau`."
        yield Missing("Figures A2 to A4: convenient ancestors and their adversarial images", advice)
        return
    rule = "Those on which every attack succeeded against some model. The paper has 84 of 100. "
    yield _ancestors(evidence, convenient, "figure_a2", "Figure A2. The convenient ancestors", rule)
    (example,) = examples(convenient)
    of_model = pl.concat(examples(convenient.filter(model=example["model"][0]), _MOST_COLUMNS))
    of_image = convenient.filter(image_id=example["image_id"][0], repeat=example["repeat"][0])
    for name, rows, by, caption in (
        (
            "3",
            of_model,
            "image",
            f"against {example['model'][0]}. The first is the example, and the others are next to it in L2",
        ),
        ("4", of_image, "model", f"of {example['image'][0]}, against up to {_MOST_COLUMNS} models"),
    ):
        title = f"Figure A{name}. Adversarial images, by {'ancestor' if by == 'image' else 'model'}"
        yield Exhibit(
            f"figure_a{name}", title, f"Images {caption}. {EXAMPLE_RULE}", figure=_gallery(evidence, rows, by)
        )


def _with_names(evidence: Evidence, table: pl.DataFrame, *columns: str) -> pl.DataFrame:
    def name(model: str, index: int | None) -> str:
        return "all" if index is None else evidence.class_name(model, index)

    names = [pl.Series(each, [name(*row) for row in table.select("model", each).iter_rows()]) for each in columns]
    return table.with_columns(names)


def _in_paper() -> pl.Expr:
    return pl.col("label").replace_strict(published.PAIRS, default=None).eq_missing(pl.col("target"))


def _pairs(evidence: Evidence, runs: pl.DataFrame) -> Exhibit:
    pairs = runs.group_by("label", "target", maintain_order=True).agg(
        pl.first("model"), images=pl.col("image_id").n_unique()
    )
    pairs = pairs.with_columns(one_of_the_papers=pl.when(_in_paper()).then(pl.lit("yes")).otherwise(pl.lit("no")))
    table = _with_names(evidence, pairs, "label", "target").drop("model")
    return Exhibit("table_1", "Table 1. Class pairs", "The paper has ten pairs, with ten images each.", table)


def _counts(evidence: Evidence, runs: pl.DataFrame) -> Exhibit:
    series = runs["series"].unique(maintain_order=True).to_list()
    won = pl.col("success").fill_null(False)
    combinations = runs.group_by(*COMBINATION, "source", "label", "target", maintain_order=True).agg(
        **{name: (won & (pl.col("series") == name)).any() for name in series}, every_attack=won.all()
    )
    counts = [pl.len().alias("images"), *(pl.selectors.by_name(name).sum() for name in [*series, "every_attack"])]
    paper = published.successes()
    by_pair = combinations.group_by("model", "source", "label", "target", maintain_order=True).agg(counts)
    by_pair = by_pair.join(paper, ["source", "label"], "left", maintain_order="left")
    by_pair = by_pair.with_columns(pl.when(_in_paper()).then(pl.col("ea", "bim", "both")))
    totals = combinations.group_by("model", "source", maintain_order=True).agg(counts)
    totals = totals.join(paper.drop("label").group_by("source").sum(), "source", "left", maintain_order="left")
    few = runs.select("label", "target").n_unique() <= _MOST_PAIRS
    table = pl.concat([by_pair.clear(), totals, by_pair if few else by_pair.clear()], how="diagonal_relaxed")
    table = table.with_columns(paper=pl.format("{}, {}, {}", "ea", "bim", "both")).drop("source", "ea", "bim", "both")
    caption = (
        "Successes at each attack's τ, and the images on which every attack succeeded. The last column is the paper's: "
        "EA, BIM and both at τ = 0.999, of ten images a pair and 100 a model."
    )
    return Exhibit(
        "table_a1", "Table A1. Successes by model and pair", caption, _with_names(evidence, table, "label", "target")
    )


def _ancestors(evidence: Evidence, runs: pl.DataFrame, name: str, title: str, rule: str) -> Exhibit:
    distinct = runs.unique("image_id", keep="first", maintain_order=True)
    shown = distinct.head(_MOST_ANCESTORS).sort("label", "image")
    stored = dict(evidence.store.clean_images(shown["clean_id"]))
    sheet = mosaic([stored[clean_id] for clean_id in shown["clean_id"]], 10)
    width = WIDTH * min(1, max(len(shown), 3) / 7)
    figure = Figure(figsize=(width, width * len(sheet) / sheet.shape[1]))
    figure.add_axes((0, 0, 1, 1), frame_on=False, xticks=[], yticks=[]).imshow(sheet)
    return Exhibit(name, title, f"{rule}{len(shown)} of {len(distinct):,} are shown, in order of class.", figure=figure)


def _gallery(evidence: Evidence, runs: pl.DataFrame, by: str) -> Figure:
    columns = runs[by].unique(maintain_order=True)[:_MOST_COLUMNS].to_list()
    series = runs["series"].unique(maintain_order=True).to_list()
    grid: list[list[Picture | None]] = [[None] * len(columns) for _ in range(1 + len(series))]
    for run, clean, adversarial in evidence.image_pairs(runs.filter(pl.col(by).is_in(columns))):
        column = columns.index(run[by])
        label, predicted = (evidence.class_name(run["model"], run[name]) for name in ("label", "predicted"))
        grid[0][column] = Picture(clean, label if by == "image" else run["model"])
        grid[1 + series.index(run["series"])][column] = Picture(
            adversarial, f"{predicted}, p = {run['confidence']:.3f}"
        )
    return pictures(grid, ["clean", *series])
