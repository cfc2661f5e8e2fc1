"""What the report says. A new table or figure is one more entry here."""

import json
from collections.abc import Collection, Iterator
from dataclasses import replace

import polars as pl

from sweep.analyses import answer, between_jobs, figures, gallery, rates, robust_accuracy, transfer_matrix
from sweep.analyses.budget_sections import Distances, budget_exhibits
from sweep.analyses.exhibit import Exhibit
from sweep.analyses.grids import heatmap
from sweep.analyses.labels import bound_label, readable, short_names
from sweep.analyses.style import MOST_LINES, MOST_PANELS, short_series_name
from sweep.store.clean import clean_answers, clean_counts
from sweep.store.reader import Store
from sweep.store.robustness import given_labels

LEADING = "main", "accuracy_by_eps"  # These stand before the warnings.
_MOST_NAMED = 12  # attacks and models in the note under the main table


def exhibits(store: Store, found: answer.Answer, near: Distances, papers: Collection[int]) -> Iterator[Exhibit]:
    """`papers` are those whose chapters are wanted, whatever the jobs are called."""
    stored, results, models = store.results_by_job.collect(), found.results, store.models.collect()
    counts = clean_counts(store, answers := clean_answers(store))
    lines, panels = (results.select(keys).n_unique() for keys in (["attack", "goal"], ["job", "model"]))
    is_wide = lines > MOST_LINES or panels > MOST_PANELS
    if len(counts):
        note = _named(results, models.filter(pl.col("model").is_in(found.table["model"].implode())))
        yield Exhibit("main", answer.TITLE, answer.CAPTION, found.table, chapter="The answer", is_open=True, note=note)
        for exhibit in robust_accuracy.exhibits(store, near.linf, near.l2):
            yield replace(exhibit, chapter="The answer") if exhibit.name in LEADING else exhibit
    yield from between_jobs.exhibits(stored, store.cells) if len(store.jobs) > 1 else ()
    yield from transfer_matrix.exhibits(stored)
    if len(results):
        yield from _about_success(results, is_wide=is_wide, is_news=not found.shows_every_attack)
    if ((querying := results.remove(feedback="transfer"))["status"] == "ok").any():
        yield from budget_exhibits(querying, store.traces, models, near, is_wide=is_wide)
    if (results["status"] == "ok").any():
        yield from _about_attacks(store, results, models, counts, is_wide=is_wide)
    if (counts["defense"] != "none").any():
        yield Exhibit(
            "clean_accuracy",
            "Clean accuracy, and what the defenses cost",
            "On the selected images, with no attack. Lost and gained count the images that a defense turns from right "
            "to wrong, and from wrong to right.",
            rates.clean_accuracy(answers, given_labels(store).collect()),
        )
    yield from _of_papers_and_probes(store, results["job"].unique(maintain_order=True).to_list(), papers)
    yield from (replace(exhibit, chapter="The run") for exhibit in _about_the_run(store, models))


def _about_success(results: pl.DataFrame, *, is_wide: bool, is_news: bool) -> Iterator[Exhibit]:
    success = rates.success(results)
    if is_wide:
        job = pl.format("{}: ", "job") if success["job"].n_unique() > 1 else pl.lit("")
        named = success.with_columns(series=job + short_series_name())
        figure = heatmap(named, "series", "model", "success_rate", "Success")
        caption = "Successes over attacked cells, without defenses. Grey is where nothing was attacked."
        yield Exhibit("success_map", "Success, for every attack and model", caption, figure=figure, is_open=True)
    yield Exhibit(
        "success",
        "Success",
        "The rate is successes over attacked cells, judged on the stored 8-bit image by the plain float32 model. "
        "No attack runs where the clean image already meets the goal, or where it is not applicable: the label is "
        "the target, or there is no starting point. Intervals are Wilson's, and count an image once however often "
        "it was repeated. Medians are over successes. Each model has its own attacked images, so compare models by "
        "their robust accuracy.",
        success,
        is_open=is_news,
    )
    if len(stages := rates.successes_by_stage(results)):
        caption = (
            "A cell leaves an ensemble at its first success, so each stage meets only what those before it left. "
            "Successes of the square stage are a sign that the gradients mislead."
        )
        yield Exhibit("stages", "The stages that succeeded", caption, stages)


def _of_papers_and_probes(store: Store, jobs: list[str], papers: Collection[int]) -> Iterator[Exhibit]:
    probed = set(store.probe_cells.filter("done").select("job").unique().collect().to_series())
    first, second = ([job for job in jobs if paper in papers or job.startswith(f"paper{paper}")] for paper in (1, 2))
    if not (probed or first or second):
        return
    # Their statistics take most of a second to import.
    from sweep.analyses import beyond, paper1, paper2
    from sweep.analyses.paper1.evidence import Evidence

    several = len(store.jobs) > 1
    for number, job in ((number, job) for number, job in enumerate(jobs, start=1) if job in (*probed, *first)):
        evidence = Evidence(Store(store.layout.root, job))
        own = ("Paper 1", paper1.exhibits) if job in first else ("Probes", paper1.probe_exhibits)
        for stem, title, make in (("paper1", *own), ("beyond", "Beyond the papers", beyond.exhibits)):
            for exhibit in make(evidence):
                name, chapter = f"{stem}_{f'job_{number}_' * several}{exhibit.name}", title + f" ({job})" * several
                yield replace(exhibit, name=name, chapter=chapter)
    for exhibit in paper2.exhibits(store) if second else ():
        yield replace(exhibit, name=f"paper2_{exhibit.name}", chapter="Paper 2")


def _weights(models: pl.DataFrame) -> list[str]:
    """Names each model's weights. Its id is a hash of them and of its code."""
    source = pl.col("source").str.replace(r".*[/\\]([^/\\]*:)", "$1")  # A factory's folder is of no use to a reader.
    parts = pl.concat_str(source, "weights", "id " + pl.col("model_id").str.head(12), separator=", ", ignore_nulls=True)
    return models.select(parts).to_series().to_list()


def _named(results: pl.DataFrame, models: pl.DataFrame) -> str:
    """Spells out a table's attacks and models, so that it can stand alone in a paper."""
    attacks = results.unique("attack", maintain_order=True).select("attack", "method", "attack_params", "norm", "eps")
    short = short_names(models["model"])
    if max(len(attacks), len(models)) > _MOST_NAMED:
        return f"Attacks: {', '.join(results['method'].unique(maintain_order=True))}."
    used = "; ".join(
        f"{'' if name.startswith(method) else f'{name} is '}{method} ({_settings_text(*rest)})"
        for name, method, *rest in attacks.iter_rows()
    )
    weights = "; ".join(f"{short[name]} is {own}" for name, own in zip(models["model"], _weights(models), strict=True))
    return f"Attacks: {used}. Models: {weights}."


def _about_attacks(
    store: Store, results: pl.DataFrame, models: pl.DataFrame, counts: pl.DataFrame, *, is_wide: bool
) -> Iterator[Exhibit]:
    yield Exhibit(
        "noise",
        "Noise",
        "Medians are over successes, on [0, 1] pixels. The noise rate is 1 − SSIM; the paper form is in the units of "
        "“From Attack to Defense”. The largest L∞ is over all attacked cells, in 8-bit levels.",
        rates.noise(results),
    )
    # A bounded attack's noise is as large as its bound.
    if results["eps"].has_nulls() and not is_wide:
        caption = "Median, quartiles and range over successes. Beside each box: successes over attacked cells."
        yield Exhibit("noise_spread", "Spread of the noise", caption, figure=figures.noise_of_successes(results))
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
    if effect.filter(~rates.UNDEFENDED)["attacked"].sum() and not is_wide:
        yield Exhibit(
            "success_after_defenses",
            "Success after each defense",
            "Lines are 95% intervals. Beside each point: successes over attacked cells, the same for each defense.",
            figure=figures.defenses(effect),
        )
    examples = gallery.choose_examples(results)
    clean, adversarial = store.clean_images(examples["clean_id"]), store.adversarial_images(examples["attack_id"])
    class_names = dict(models.select("model_id", "classes").iter_rows())
    figure = gallery.gallery(examples, dict(clean), dict(adversarial), class_names)
    yield Exhibit("gallery", "Gallery", gallery.RULE, figure=figure)


def _about_the_run(store: Store, models: pl.DataFrame) -> Iterator[Exhibit]:
    size = pl.format("{}×{}×{}", "channels", "height", "width")
    described = models.select(
        "model",
        "family",
        "depth",
        "parameters",
        "class_count",
        input=size,
        weights=pl.Series(_weights(models), dtype=pl.String),
    )
    yield Exhibit("models", "Models", "A model's id is a hash of its weights and its code.", described)

    settings = store.results_by_job.select(
        "job", "dataset", "seed", "attack", "attack_params", "norm", "eps", "device", "backend", "precision"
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
