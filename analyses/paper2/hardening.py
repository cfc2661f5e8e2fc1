"""Experiment 4, continued: bit squeezing and adversarial training against depth. Figure 9, and training itself."""

import polars as pl
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from sweep.analyses.exhibit import Exhibit
from sweep.analyses.findings import Findings, Missing, for_each_attack
from sweep.analyses.inference import estimates
from sweep.analyses.labels import GROUP, defense_labels
from sweep.analyses.paper2.defenses import SURVIVAL, of_successes
from sweep.analyses.paper2.drawing import chart, points
from sweep.analyses.paper2.evidence import (
    ADD_DEPTHS,
    Evidence,
    ends_of_families,
    main_dataset,
    one_job_a_dataset,
    origin,
    with_depths,
)
from sweep.analyses.rates import (
    ATTACKED,
    RIGHT_WHEN_CLEAN,
    UNDEFENDED,
    on_shared_images,
    success_columns,
    without_collapsed,
)
from sweep.analyses.rates import of_successes as median_of_successes
from sweep.analyses.style import WIDTH, legend_below, look

_IS_DERIVED = pl.col("derived_model_id").is_not_null()
_KEYS = "dataset", "family", "depth", "model", "series", "method", "defense"


def findings(evidence: Evidence) -> Findings:
    afresh = evidence.rows.filter("adaptive", ATTACKED, RIGHT_WHEN_CLEAN, _IS_DERIVED)
    judged = pl.concat([of_successes(evidence).filter(~pl.col("adaptive")), afresh])
    squeezed, hardened = judged.filter(pl.col("defense").str.starts_with("bit_squeeze")), judged.filter(_IS_DERIVED)
    yield from _claims(evidence, squeezed, hardened)
    for letter, title, rows, name in (
        ("a", "Bit squeezing", squeezed, '"bit_squeeze"'),
        ("b", "Adversarial training", hardened, '"adversarial_training", with `adaptive = [false, true]`'),
    ):
        if (runs := main_dataset(with_depths(rows, "job"))).is_empty():
            yield Missing(
                f"Figure 9{letter}: {title.lower()} against depth", f"Add {ADD_DEPTHS}, and the defense {name}."
            )
            continue
        table = estimates(runs.sort("adaptive", maintain_order=True), (*_KEYS, "adaptive")).drop("method")
        kind = pl.when("adaptive").then(pl.lit("Fresh attacks' success")).otherwise(pl.lit("Still a success"))
        quantity = pl.format("{}\n{}", kind, pl.col("defense").str.replace_all(r"^\S+ |, adaptive$", ""))
        figure = chart(
            [points(table, "success", quantity, panel="family", x="depth", line="series")], "Layers", evidence.series
        )
        fresh = "Fresh attacks, which the paper lacks, are on the images that the derived model gets right. "
        caption = f"{SURVIVAL} {fresh * runs['adaptive'].any()}"
        yield Exhibit(
            f"figure_9{letter}", f"Figure 9{letter}. {title} against depth", caption + origin(runs), table, figure
        )
    if len(evidence.all_rows.filter(_IS_DERIVED)):
        yield _side_by_side(evidence)
    if len(curves := evidence.store.learning_curves.collect()):
        yield _learning_curves(curves)


def _claims(evidence: Evidence, squeezed: pl.DataFrame, hardened: pl.DataFrame) -> Findings:
    table = estimates(one_job_a_dataset(with_depths(squeezed.filter(method="simba"), "job")), _KEYS)
    yield from for_each_attack(
        "After bit squeezing, fewer of SimBA's images survive on a family's deepest model than on its shallowest",
        "in Figure 9",
        ends_of_families(table, "success_rate", ".0%", "defense"),
        pl.col("largest") < 0,
        "{text}",
    )
    keys, hardened = ("job", "dataset", "series", "defense"), one_job_a_dataset(hardened)
    named = pl.format("{} on {}, {}", "series", "dataset", "defense")
    yield from for_each_attack(
        "Adversarial training helps: under half of the stored successes survive",
        "in Figure 9",
        estimates(hardened.remove("adaptive"), keys).with_columns(series=named),
        pl.col("success_rate") < 0.5,
        "{success_rate:.0%} do",
    )
    shared = on_shared_images(_beside_originals(evidence.rows.join(hardened, "job", "semi", maintain_order="left")))
    before = pl.col("success").filter(UNDEFENDED).first().over(*GROUP, "clean_id", "label", "target", "repeat")
    fresh = shared.with_columns(before=before).filter("adaptive")
    yield from for_each_attack(
        "It also halves the success of a fresh attack, on the same images",
        "not tested",
        estimates(fresh, keys, pl.col("before")).with_columns(series=named),
        pl.col("success_rate") < pl.col("before") / 2,
        "{success_rate:.0%}, from {before:.0%}",
    )


def _beside_originals(rows: pl.DataFrame) -> pl.DataFrame:
    """The derived models' rows, and their originals' under the same attacks."""
    return rows.filter(UNDEFENDED | _IS_DERIVED, _IS_DERIVED.any().over(GROUP))


def _side_by_side(evidence: Evidence) -> Exhibit:
    keys, rows = ("job", "model", "series", "defense"), _beside_originals(evidence.all_rows)
    rates = (
        on_shared_images(without_collapsed(rows, evidence.clean))
        .group_by(keys)
        .agg(**success_columns(), median_l2=median_of_successes("l2"), median_queries=median_of_successes("queries"))
    )
    clean = evidence.clean.select(
        *("job", "model", "defense_params"),
        defense_name="defense",
        collapsed=pl.when("collapsed").then(pl.lit("yes")).otherwise(pl.lit("no")),
        clean_accuracy_rate=pl.col("clean") / pl.col("images"),
    )
    whole = evidence.store.accuracy.select(
        "job", judge="model_id", whole_set_accuracy_rate=pl.col("top1") / pl.col("images")
    )
    table = (
        rows.select(*keys, "defense_name", "defense_params", judge=pl.coalesce("derived_model_id", "model_id"))
        .unique(maintain_order=True)
        .join(clean, ["job", "model", "defense_name", "defense_params"], maintain_order="left")
        .join(whole.collect().unique(["job", "judge"]), ["job", "judge"], "left", maintain_order="left")
        .join(rates, keys, "left", maintain_order="left")
        .sort("job", "model", "series", maintain_order=True)
        .drop("judge", "defense_name", "defense_params")
    )
    caption = (
        "A derived model judges images that were made against the original, which flatters it; in an adaptive row it "
        "is attacked afresh. An attack without a bound nearly always succeeds, so compare its L2. Clean accuracy is on "
        "the selected images. Success is on those that the original and each of its derived models get right, and a "
        "collapsed model has none."
    )
    return Exhibit("adversarial_training", "Adversarial training, oblivious and adaptive", caption, table)


def _learning_curves(curves: pl.DataFrame) -> Exhibit:
    curves = curves.with_columns(defense=defense_labels(curves)).drop("defense_params")
    name = pl.when(defense="none").then("model").otherwise(pl.format("{}, {}", "model", "defense"))
    figure, handles = Figure(figsize=(WIDTH, 3), layout="constrained"), {}
    loss, accuracy = figure.subplots(1, 2)
    for place, own in enumerate(curves.with_columns(name=name).partition_by("training_id")):
        for axes, column in ((loss, "loss"), (accuracy, "accuracy")):
            style = look(place) | {"markersize": 4, "markevery": 1 + len(own) // 20}
            (handles[own["name"][0]],) = axes.plot(own["epoch"], own[column], **style)
            axes.set_xlabel("Epoch")
            axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    loss.set(ylabel="Cross-entropy", ylim=(0, None))
    accuracy.set(ylabel="Accuracy", ylim=(0, 1.02))
    accuracy.yaxis.set_major_formatter(PercentFormatter(1))
    legend_below(figure, handles)
    caption = "On the images that each epoch trained on, augmented or adversarial as they were."
    return Exhibit("learning_curves", "Learning curves", caption, curves.rename({"rate": "learning_rate"}), figure)
