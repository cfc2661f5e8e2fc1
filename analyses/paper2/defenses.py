"""Experiment 4: preprocessors. Figures 7 and 8."""

import polars as pl

from sweep.analyses.exhibit import Exhibit
from sweep.analyses.findings import Findings, Missing, for_each_attack
from sweep.analyses.gallery import stretched_noise
from sweep.analyses.inference import estimates
from sweep.analyses.paper2.drawing import chart, points
from sweep.analyses.paper2.evidence import Evidence, one_job_a_dataset, origin
from sweep.analyses.pictures import Picture, pictures
from sweep.analyses.rates import ATTACKED, RIGHT_WHEN_CLEAN, UNDEFENDED

SURVIVAL = (
    "The paper's measure: the share of successful attacks that survive the defense, even on an image that the defense "
    "gets wrong by itself. The 95% intervals count an image once."
)
_MOST_DEFENSES_SHOWN = 4
_IS_SQUEEZING = pl.col("defense").str.starts_with("bit_squeeze")


def of_successes(evidence: Evidence) -> pl.DataFrame:
    """What each defense makes of the images that fooled the undefended model, so that its rates start from 100%."""
    won = evidence.runs.filter("success").select("job", "attack_id")
    return evidence.rows.filter(~UNDEFENDED, ATTACKED).join(won, ["job", "attack_id"], "semi", maintain_order="left")


def findings(evidence: Evidence) -> Findings:
    judged = one_job_a_dataset(of_successes(evidence).filter(pl.col("derived_model_id").is_null()))
    restored = pl.col("predicted") == pl.col("label")
    table = estimates(
        judged,
        ("dataset", "series", "method", "defense"),
        (~RIGHT_WHEN_CLEAN).alias("wrong_when_clean_rate"),
        restored.alias("label_restored_rate"),
        confidence_score=pl.col("confidence").filter(restored),
        noise=pl.col("defended_noise_rate"),
    )
    yield from _claims(table.with_columns(series=pl.format("{} on {}", "series", "dataset")))
    if judged.is_empty():
        advice = 'Add [[defenses]] named "bit_squeeze", "median" and "jpeg". They need a successful attack.'
        yield Missing("Figures 7 and 8: preprocessors", advice)
        return
    yield _example(evidence, judged)
    figure = chart(
        [points(table, "success", "Still a success", panel="dataset", x="defense", line="series")],
        "Defense",
        evidence.series,
    )
    caption = (
        f"{SURVIVAL} It is over all models. The attacks do not know of the defense, which flatters it. {origin(judged)}"
    )
    yield Exhibit("figure_8", "Figure 8. Success after each defense", caption, figure=figure)
    caption = (
        "Wrong when clean is the share of the same images that the defense misclassifies with no attack. "
        "The confidence score is the model's, where the label is restored. Noise is 1 − SSIM against the clean image."
    )
    shown = table.drop("method", pl.selectors.matches("^(confidence_score|noise)_(low|high)$"))
    yield Exhibit("figure_8_numbers", "Figure 8, in numbers", caption, shown)


def _claims(table: pl.DataFrame) -> Findings:
    rate, noise = pl.col("success_rate"), pl.col("noise")
    summary = table.group_by("series", "method", maintain_order=True).agg(
        pl.min("images"),
        least=rate.min(),
        most=rate.max(),
        squeezed=rate.filter(_IS_SQUEEZING).min(),
        others=rate.filter(~_IS_SQUEEZING).max(),
        squeezed_noise=noise.filter(_IS_SQUEEZING).min(),
        other_noise=noise.filter(~_IS_SQUEEZING).max(),
    )
    survive, beside = "{least:.0%} to {most:.0%} survive", "after bit squeezing, and at most"
    for text, paper, method, holds, numbers in (
        ("Every preprocessor undoes the boundary attack (under 25% survive)",
         "in Figure 8", "boundary", pl.col("most") < 0.25, survive),
        ("No preprocessor does much against SimBA (over half survive)",
         "in Figure 8", "simba", pl.col("least") > 0.5, survive),
        ("Against HopSkipJump, the other preprocessors beat bit squeezing",
         "in Figure 8", "hopskipjump", pl.col("others") < pl.col("squeezed"),
         f"{{squeezed:.0%}} survive {beside} {{others:.0%}} after the others"),
        ("Bit squeezing leaves more noise on HopSkipJump's images than the other preprocessors",
         "in its example", "hopskipjump", pl.col("other_noise") < pl.col("squeezed_noise"),
         f"{{squeezed_noise:.3f}} {beside} {{other_noise:.3f}} after the others"),
    ):  # fmt: skip
        yield from for_each_attack(text, paper, summary.filter(method=method), holds, numbers)


def _example(evidence: Evidence, judged: pl.DataFrame) -> Exhibit | Missing:
    store, own = evidence.store, judged.filter(dataset=judged["dataset"][0])
    defended = dict(store.defended_images(own["task_id"]))
    if (kept := own.filter(pl.col("task_id").is_in(list(defended)))).is_empty():
        return Missing("Figure 7: an example of each defense", "Let the job run to its end.")
    preferred = kept.sort(
        pl.col("method") == "hopskipjump", "depth", descending=True, nulls_last=True, maintain_order=True
    )
    rows = kept.filter(attack_id=preferred["attack_id"][0]).head(_MOST_DEFENSES_SHOWN).to_dicts()
    run = evidence.runs.filter(attack_id=rows[0]["attack_id"]).row(0, named=True)
    clean = store.clean_image(run["clean_id"])
    top = [Picture(clean, f"Clean\n{evidence.class_name(run['model_id'], run['label'])}")]
    bottom: list[Picture | None] = [None]
    images = [store.adversarial_image(run["attack_id"]), *(defended[row["task_id"]] for row in rows)]
    for row, image in zip([run | {"defense": "Adversarial"}, *rows], images, strict=True):
        verdict = f"{evidence.class_name(row['model_id'], row['predicted'])}, p = {row['confidence']:.2f}"
        noise, largest = stretched_noise(clean, image)
        top.append(Picture(image, f"{row['defense']}\n{verdict}"))
        bottom.append(Picture(noise, f"Noise rate {row['defended_noise_rate'] or 0:.2g}\n±{largest}/255"))
    caption = (
        f"The first success of {run['series']} against the deepest model, {run['model']}: image {run['image']}. The "
        "noise is against the clean image, and is stretched to fill the range; grey is zero."
    )
    return Exhibit("figure_7", "Figure 7. One image under each defense", caption, figure=pictures([top, bottom]))
