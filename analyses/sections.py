"""What the report says. A new table or figure is one more entry here."""

import json
from collections.abc import Iterator
from dataclasses import replace

import polars as pl

from sweep.analyses import beyond, figures, gallery, paper1, paper2, rates, robust_accuracy
from sweep.analyses.budget_sections import Distances, budget_exhibits
from sweep.analyses.exhibit import Exhibit
from sweep.analyses.labels import bound_label, labelled, readable
from sweep.analyses.paper1.evidence import Evidence
from sweep.store.clean import clean_answers, clean_counts
from sweep.store.reader import Store


def notices(store: Store) -> Iterator[str]:
    """What a reader must know before trusting a number."""
    done = store.all_results.select("task_id").collect().to_series().implode()
    errors = dict(store.errors.group_by("job").len().collect().iter_rows())
    unaided = store.results_by_job.filter(pl.col("attack_params").str.contains('"surrogates":[]', literal=True))
    unaided_models = dict(unaided.group_by("job").agg(pl.col("model").unique().sort()).collect().iter_rows())
    for name, notes in store.jobs.items():
        cells = store.cells.filter(pl.col("job") == name).unique("task_id").collect()
        if missing := (~cells["task_id"].is_in(done)).sum():
            yield (
                f"{name}: {missing:,} of {len(cells):,} cells have no result yet. Attacks that succeed tend to finish "
                "first, so the success rates below may be too high."
            )
        if waiting := len(store.probe_cells.filter(~pl.col("done"), job=name).collect()):
            yield f"{name}: {waiting:,} probe cells are unfinished, and are left out."
        if name in errors:
            yield f"{name}: the last run had {errors[name]:,} errors, listed at the end."
        if (cells["label_source"] == "predicted").any():
            yield (
                f"{name}: the images have no labels, so each model's clean prediction serves as the label. "
                "Accuracy here means agreement with that prediction."
            )
        if name in unaided_models:
            yield (
                f"{name}: against {', '.join(unaided_models[name])}, mga ran with no surrogate other than the target. "
                "It then starts from random signs, and needs more queries than the published attack."
            )
        if notes["merged"]:
            yield f"{name}: {notes['merged']:,} images were merged with others that have the same pixels and label."
        if notes["trained_on"]:
            yield f"{name}: {notes['trained_on']:,} images were left out, because a model is trained on them."
        if notes["count"] and notes["images"] < notes["count"]:
            yield f"{name}: {notes['count']:,} images were asked for, and only {notes['images']:,} qualify."


def exhibits(store: Store, near: Distances) -> Iterator[Exhibit]:
    results, models = labelled(store.results_by_job.collect()), store.models.collect()
    counts = clean_counts(store, answers := clean_answers(store))
    if len(counts):
        yield robust_accuracy.exhibit(store, near.linf)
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
    if (results["status"] == "ok").any():
        yield from budget_exhibits(results, store.traces, models, near)
        yield from _about_attacks(store, results, models, counts)
    if len(accuracy := rates.clean_accuracy(answers)):
        yield Exhibit(
            "clean_accuracy",
            "Clean accuracy, and what the defenses cost",
            "On the selected images, with no attack. Lost and gained count the images that a defense turns from right "
            "to wrong, and from wrong to right.",
            accuracy,
        )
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
    yield from (replace(exhibit, chapter="The run") for exhibit in _about_the_run(store, models))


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
        "job", "dataset", "seed", "attack", "attack_params", "eps", "device", "backend"
    )
    used = settings.filter(pl.col("backend").is_not_null()).unique(maintain_order=True).collect()
    versions = [json.loads(text) for text in store.runs.select("versions").collect().to_series()]
    latest = ", ".join(f"{name} {version}" for name, version in versions[-1].items()) if versions else ""
    if len(used):
        texts = [_settings_text(*row) for row in used.select("attack_params", "eps").iter_rows()]
        used = used.with_columns(attack_params=pl.Series(texts)).drop("eps")
        yield Exhibit("settings", "Settings", latest and f"The last run used {latest}.", used)

    errors = store.errors.group_by("job", "stage", "message", maintain_order=True)
    if len(causes := errors.agg(errors=pl.len(), first_image=pl.col("image").min()).collect()):
        yield Exhibit("errors", "Errors", "Running the job again retries these.", causes)


def _settings_text(params: str, eps: float | None) -> str:
    settings = json.loads(params) | ({"eps": bound_label(eps)} if eps else {})
    return ", ".join(f"{key}={readable(value)}" for key, value in settings.items() if value is not None)
