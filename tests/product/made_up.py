"""Stores whose cells and verdicts are made up, so that a test can cover many cases without running an attack."""

import itertools
import json
import random

import polars as pl

import sweep
from sweep.store.tables import JOB_CELLS, TABLES
from sweep.store.writer import Writer

CLASSES = 4
SHORT_LIST = (
    "task_id",
    "attack_id",
    "model_id",
    "clean_id",
    "attack",
    "model",
    "dataset",
    "image",
    "label_source",
    "goal",
)


def cell(image, *, model="m", attack="pgd", eps=8 / 255, norm=None, defense="none", adaptive=False, **facts):
    """An image's number gives its label. Unless `facts` say otherwise, it is right when clean and the attack fails."""
    label, derived = image % CLASSES, f"{model}+" if defense == "adversarial_training" else None
    run = f"{model} {image} {attack} {eps} {norm} {facts.get('target')} {facts.get('tau')} {adaptive and defense}"
    row = {
        **dict.fromkeys(["target", "tau"]),
        **{"task_id": f"{run} {defense}", "attack_id": run, "prediction_id": f"{model} {image} {defense}"},
        **{"model": model, "model_id": model, "derived_model_id": derived, "dataset": "set", "repeat": 0},
        **dict.fromkeys(["image", "image_id", "clean_id"], str(image)),
        **{"label": label, "label_source": "given", "goal": "untargeted", "feedback": "gradients"},
        **{"attack": attack, "attack_params": json.dumps({"eps": eps} | ({"norm": norm} if norm == "l2" else {}))},
        **{"eps": eps, "norm": norm},
        **{"defense": defense, "defense_params": "{}", "adaptive": adaptive},
        **{"status": "ok", "success": False, "predicted": label, "clean_predicted": label, "queries": 10},
        **{"confidence": 0.6, "p_label": 0.6, "linf": int((eps or 0) * 255) / 255},
        **({"l2": eps, "linf": 0.1} if norm == "l2" else {"l2": 50 * (eps or 0)}),
    }
    return row | facts


def fooled(image):
    return {"success": True, "predicted": (image + 1) % CLASSES, "p_label": 0.1}


def store_of(folder, *, short=False, notes=None, **jobs):
    """A cell whose status is None is listed, and has no result. `short` lists are as release 0.1.0 wrote them."""
    cells = {row["task_id"]: row for rows in jobs.values() for row in rows}.values()
    predictions = {
        row["prediction_id"]: row
        | {"predicted": row["clean_predicted"], "confidence": row.get("clean_confidence", 1 / (2 + place))}
        | ({"model_id": row["derived_model_id"], "defense": "none"} if row["derived_model_id"] else {})
        for place, row in enumerate(cells)
        if row["clean_predicted"] is not None
    }
    models = [{"model": name, "model_id": name, "class_count": CLASSES} for name in {row["model"] for row in cells}]
    with Writer(folder) as writer:
        results = [row for row in cells if row["status"]]
        tables = {"results": results, "predictions": predictions.values(), "models": models}
        writer.add({name: [{key: row.get(key) for key in TABLES[name]} for row in tables[name]] for name in tables})
        for name, rows in jobs.items():
            listed = [{key: row.get(key) for key in (SHORT_LIST if short else JOB_CELLS)} for row in rows]
            about = {"run_id": "run", "count": None, "merged": 0, "trained_on": 0, **(notes or {})}
            writer.remember_job(name, pl.DataFrame(listed, JOB_CELLS), about)
    return sweep.open(folder)


def random_cells(seed, models):
    """Each model gets its own few attacks and defenses. The defense `identity` repeats the undefended verdicts."""
    rng, cells = random.Random(seed), []
    bounds = [(None, eps) for eps in (None, 2 / 255, 0.03, 8 / 255)] + [("linf", 8 / 255), ("linf", 0.05)]
    bounds += [("l2", eps) for eps in (None, 0.03, 0.5, 0.501)]
    for model in models:
        attacks = {
            (rng.choice(["pgd", "square", "cascade"]), *rng.choice(bounds), *goal)
            for goal in rng.choices([(None, None), (1, None), (None, 0.9)], [4, 1, 1], k=rng.randint(1, 5))
        }
        fronts = [("none", False)] + [
            (name, adaptive)
            for name in ("jpeg", "adversarial_training")
            for adaptive in rng.choice([[], [False], [True], [False, True]])
        ]
        lost, strength = rng.choice([0, 0, 0.2]), rng.random()
        for image in range(5):
            # At most two images are wrong, which is too few to call the model collapsed.
            clean = {name: (image + (image < 2 and rng.random() < 0.4)) % CLASSES for name, _ in fronts}
            for (attack, norm, eps, target, tau), (defense, adaptive) in itertools.product(
                sorted(attacks, key=str), fronts
            ):
                row = cell(
                    image,
                    model=model,
                    attack=attack,
                    eps=eps,
                    norm=norm,
                    defense=defense,
                    adaptive=adaptive,
                    target=target,
                    tau=tau,
                )
                row |= _verdict(rng, row, clean[defense if adaptive else "none"], strength)
                row |= {"clean_predicted": clean[defense]} | ({"status": None} if rng.random() < lost else {})
                cells.append(row)
                if defense == "none":
                    ids = {name: f"{row[name]} identity" for name in ("task_id", "attack_id", "prediction_id")}
                    cells.append(row | ids | {"defense": "identity", "adaptive": True})
    return cells


def _verdict(rng, row, faced, strength):
    label, target = row["label"], row["target"]
    unattacked = dict.fromkeys(["success", "predicted", "confidence", "p_label", "linf", "l2"]) | {"queries": 0}
    if label == target:
        return unattacked | {"status": "is_target"}
    if faced == target or (target is None and faced != label):
        return unattacked | {"status": "misclassified"}
    if rng.random() < 0.03:
        return unattacked | {"status": "no_start"}
    facts = {"queries": int(rng.random() > 0.03), "stop_reason": rng.choice(["steps"] * 9 + ["max_queries"])}
    if row["norm"] == "l2":
        facts |= {"l2": (row["eps"] or 1) * rng.choice([1, rng.random()]), "linf": rng.randint(1, 20) / 255}
    else:
        facts |= {"l2": rng.random() ** 2, "linf": rng.randint(1, int((row["eps"] or 0.08) * 255)) / 255}
    if rng.random() > strength:
        return facts
    predicted = rng.choice([each for each in range(CLASSES) if each != label])
    success = predicted == target if target is not None else not row["tau"] or rng.random() < 0.5
    return facts | {"success": success, "predicted": predicted, "p_label": rng.choice([0.1, 0.1, 0.0, 0.5999])}
