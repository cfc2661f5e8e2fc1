"""What the report says. A new table or figure is one more entry here."""

import json
from collections.abc import Iterator
from dataclasses import replace

import polars as pl

from sweep.analyses import figures, gallery, rates, robust_accuracy, transfer_matrix
from sweep.analyses.budget_sections import Distances, budget_exhibits
from sweep.analyses.exhibit import Exhibit
from sweep.analyses.labels import bound_label, labelled, readable
from sweep.store.clean import clean_answers, clean_counts
from sweep.store.reader import Store


def exhibits(store: Store, near: Distances, *, papers: bool) -> Iterator[Exhibit]:
    stored, models = store.results_by_job.collect(), store.models.collect()
    results = labelled(stored)
    counts = clean_counts(store, answers := clean_answers(store))
    if len(counts):
        yield from robust_accuracy.exhibits(store, near.linf, near.l2)
    if len(results):
        yield Exhibit(
            "success",
            "Success",
            "The rate is successes over attacked cells, judged on the stored 8-bit image by the plain float32 model. "
            "No attack runs where the clean image already meets the goal, or where it is not applicable: the label is "
            "the target, or there is no starting point. Intervals are Wilson's, and count an image once however often "
            "it was repeated. Medians are over successes. Each model has its own attacked images, so compare models by "
            "their robust accuracy.",
            rates.success(results),
        )
    if len(stages := rates.successes_by_stage(results)):
        caption = (
            "A cell leaves an ensemble at its first success, so each stage meets only what those before it left. "
            "Successes of the square stage are a sign that the gradients mislead."
        )
        yield Exhibit("stages", "The stages that succeeded", caption, stages)
    yield from transfer_matrix.exhibits(stored)
    if ((querying := results.remove(feedback="transfer"))["status"] == "ok").any():
        yield from budget_exhibits(querying, store.traces, models, near)
    if (results["status"] == "ok").any():
        yield from _about_attacks(store, results, models, counts)
    if len(accuracy := rates.clean_accuracy(answers)):
        yield Exhibit(
            "clean_accuracy",
            "Clean accuracy, and what the defenses cost",
            "On the selected images, with no attack. Lost and gained count the images that a defense turns from right "
            "to wrong, and from wrong to right.",
            accuracy,
        )
    if papers:
        yield from _of_the_papers(store, results)
    yield from (replace(exhibit, chapter="The run") for exhibit in _about_the_run(store, models))


def _of_the_papers(store: Store, results: pl.DataFrame) -> Iterator[Exhibit]:
    # Their statistics take most of a second to import.
    from sweep.analyses import beyond, paper1, paper2
    from sweep.analyses.paper1.evidence import Evidence

    for number, job in enumerate(results["job"].unique(maintain_order=True), start=1):
        several = len(store.jobs) > 1
        evidence = Evidence(Store(store.layout.root, job))
        for stem, title, found in (
            ("beyond", "Beyond the papers", beyond.exhibits(evidence)),
            ("paper1", "Paper 1's analyses", paper1.exhibits(evidence)),
        ):
            chapter = title + (f" ({job})" if several else "")
            for exhibit in found:
                yield replace(exhibit, name=f"{stem}_{f'job_{number}_' * several}{exhibit.name}", chapter=chapter)
    for exhibit in paper2.exhibits(store) if len(results) else ():
        yield replace(exhibit, name=f"paper2_{exhibit.name}", chapter="Paper 2's analyses")


def _about_attacks(
    store: Store, results: pl.DataFrame, models: pl.DataFrame, counts: pl.DataFrame
) -> Iterator[Exhibit]:
    yield Exhibit(
        "noise",
        "Noise",
        "Medians are over successes, on [0, 1] pixels. The noise rate is 1 − SSIM; the paper form is in the units of "
        "“From Attack to Defense”. The largest L∞ is over all attacked cells, in 8-bit levels.",
        rates.noise(results),
    )
    yield Exhibit(
        "noise_spread",
        "Spread of the noise",
        "Median, quartiles and range over successes. Beside each box: successes over attacked cells.",
        figure=figures.noise_of_successes(results),
    )
    effect = rates.defense_effect(rates.without_collapsed(results, counts))
    if (effect["defense"] != "none").any():
        yield Exhibit(
            "defenses",
            "What the defenses do",
            "The rows of one model, attack and goal count the same images: those that the model gets right when clean, "
            "without a defense and under each. A collapsed model is left out. Unless it is adaptive, a defense meets "
            "the finished adversarial image. The attack does not know of it, which flatters the defense. An attack can "
            "miss its goal without the label being restored.",
            effect,
        )
    if effect.filter(~rates.UNDEFENDED)["attacked"].sum():
        yield Exhibit(
            "success_after_defenses",
            "Success after each defense",
            "Beside each point: successes over attacked cells, which are the same for each defense.",
            figure=figures.defenses(effect),
        )
    examples = gallery.choose_examples(results)
    clean, adversarial = store.clean_images(examples["clean_id"]), store.adversarial_images(examples["attack_id"])
    class_names = dict(models.select("model_id", "classes").iter_rows())
    figure = gallery.gallery(examples, dict(clean), dict(adversarial), class_names)
    yield Exhibit("gallery", "Gallery", gallery.RULE, figure=figure)


def _about_the_run(store: Store, models: pl.DataFrame) -> Iterator[Exhibit]:
    size = pl.format("{}×{}×{}", "channels", "height", "width")
    described = models.select("model", "source", "family", "depth", "parameters", "class_count", input=size)
    yield Exhibit("models", "Models", "", described)

    settings = store.results_by_job.select(
        "job", "dataset", "seed", "attack", "attack_params", "norm", "eps", "device", "backend"
    )
    used = settings.filter(pl.col("backend").is_not_null()).unique(maintain_order=True).collect()
    versions = [json.loads(text) for text in store.runs.select("versions").collect().to_series()]
    latest = ", ".join(f"{name} {version}" for name, version in versions[-1].items()) if versions else ""
    if len(used):
        texts = [_settings_text(*row) for row in used.select("attack_params", "norm", "eps").iter_rows()]
        used = used.with_columns(attack_params=pl.Series(texts)).drop("norm", "eps")
        yield Exhibit("settings", "Settings", latest and f"The last run used {latest}.", used)

    errors = store.errors.group_by("job", "stage", "message", maintain_order=True)
    if len(causes := errors.agg(errors=pl.len(), first_image=pl.col("image").min()).collect()):
        yield Exhibit("errors", "Errors", "Running the job again retries these.", causes)


def _settings_text(params: str, norm: str, eps: float | None) -> str:
    settings = json.loads(params) | ({"eps": bound_label(eps, norm)} if eps else {})
    return ", ".join(f"{key}={readable(value)}" for key, value in settings.items() if value is not None)
