import polars as pl
import pytest
import torch

from sweep import InputError
from sweep.attacks import ATTACKS
from sweep.defenses import DEFENSES
from tests import nets
from tests.product.jobs import results_of, run

CHAIN = {"name": "chain", "of": [{"name": "median"}, {"name": "jpeg", "quality": 90}]}


def test_every_attack_runs_through_a_chain_and_is_judged_by_it(job, out):
    job["attacks"] = [
        {"name": name, "target": None if name in ("boundary", "hopskipjump", "rays") else 1}
        | {"bim": {}, "pgd": {}, "mi_fgsm": {"surrogates": "toy"}}.get(name, {"max_queries": 500})
        | ({"eps": "64/255"} if hasattr(attack.settings, "eps") else {})
        for name, attack in ATTACKS.items()
    ]
    job["defenses"] = [CHAIN | {"adaptive": [False, True]}]
    store = run(job, out).store
    rows = store.results.filter(status="ok", defense="chain").collect()
    assert not set(rows.filter("adaptive")["attack_id"]) & set(rows.remove("adaptive")["attack_id"])
    rates = rows.group_by("attack").agg(
        adaptive=pl.col("success").filter("adaptive").mean(),
        oblivious=pl.col("success").filter(~pl.col("adaptive")).mean(),
    )
    assert (
        len(rates) == len(ATTACKS)
        and (rates["adaptive"] >= 0.5).sum() >= len(ATTACKS) - 1
        and rates["adaptive"].mean() > rates["oblivious"].mean() + 0.2
    )
    for row in rows.iter_rows(named=True):
        image = torch.from_numpy(store.adversarial_image(row["attack_id"])).permute(2, 0, 1)[None] / 255
        defended = DEFENSES["jpeg"](90).apply(DEFENSES["median"]().apply(image))
        assert nets.convnet().eval()(defended).argmax().item() == row["predicted"]
    assert rows.filter(stop_reason="goal", adaptive=True)["success"].all()


@pytest.mark.parametrize(
    ("of", "message"),
    [
        ([], "must list the preprocessors"),
        ([{"name": "adversarial_training"}], "of\\[0\\]: unknown name"),
        ([{"name": "median"}, {"name": "jpeg", "qualty": 5}], "of\\[1\\]: unknown key 'qualty'"),
    ],
)
def test_a_bad_chain_is_refused(job, out, of, message):
    with pytest.raises(InputError, match=message):
        run(job | {"defenses": [{"name": "chain", "of": of}]}, out)


def test_adaptive_bim_breaks_each_preprocessor_on_resnet20(cifar_job, out):
    cifar_job["images"]["count"] = 40
    cifar_job["defenses"] = [{"name": name, "adaptive": True} for name in ("bit_squeeze", "median", "jpeg")]
    rows = results_of(cifar_job, out).filter("adaptive", status="ok")
    rates = rows.group_by("defense").agg(pl.mean("success"))
    assert len(rates) == 3 and rates["success"].min() >= 0.85


def test_the_first_success_of_each_attack_is_kept_as_each_preprocessor_leaves_it(job, out):
    job["attacks"], job["defenses"] = [{"name": "bim"}, {"name": "pgd"}], [{"name": "bit_squeeze", "bits": 1}]
    store = run(job, out).store
    rows = store.results.collect()
    first = rows.filter("success", defense="none").unique("attack", keep="first", maintain_order=True)["attack_id"]
    expected = rows.filter(pl.col("attack_id").is_in(first.implode()), defense="bit_squeeze")
    kept = dict(store.defended_images(rows["task_id"]))
    assert len(kept) == 2 and kept.keys() == set(expected["task_id"])
    for task_id, attack_id in expected.select("task_id", "attack_id").iter_rows():
        assert (kept[task_id] == 255 * (store.adversarial_image(attack_id) > 127)).all()
