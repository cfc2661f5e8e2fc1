"""The shuffle detector, intermediate layers and decision regions."""

import numpy as np
import polars as pl
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import mannwhitneyu

from sweep import InputError
from sweep.analyses.beyond.detector import roc
from sweep.analyses.report import write_report
from tests import nets
from tests.product.jobs import run

scores = st.lists(st.integers(0, 9), min_size=1, max_size=30).map(np.array)


@given(scores, scores)
def test_the_area_under_the_roc_curve_is_mann_and_whitneys_statistic(adversarial, clean):
    false_alarms, detections = roc(adversarial, clean)
    expected = mannwhitneyu(adversarial, clean).statistic / len(adversarial) / len(clean)
    assert np.trapezoid(detections, false_alarms) == pytest.approx(expected)


def test_the_probes_agree_with_the_plain_model_and_reach_the_report(job, out):
    job["attacks"].append({"name": "square", "eps": "32/255"})
    job["probes"] = [
        {"name": "plane", "steps": 2, "count": 2},
        {"name": "activations", "layers": ["2", "0"]},
        {"name": "shuffle", "tiles": [6]},
    ]
    store, network = run(job, out).store, nets.convnet().eval()
    clean_ids = dict(store.results.select("attack_id", "clean_id").collect().iter_rows())

    def tensor(image):
        return torch.from_numpy(image).permute(2, 0, 1)[None] / 255

    assert len(plane := store.plane.collect()) == 2 * 25
    for row in plane.iter_rows(named=True):
        clean = tensor(store.clean_image(clean_ids[row["attack_id"]]))
        first, second = (tensor(store.adversarial_image(row[key])) - clean for key in ("attack_id", "second_attack_id"))
        mixed = (clean + row["first"] * first + row["second"] * second).clamp(0, 1)
        assert network(mixed).softmax(dim=1)[0, row["label"]].item() == pytest.approx(row["p_label"], abs=1e-4)
    assert len(layers := store.layers.collect()) == 12 * 2
    for row in layers.iter_rows(named=True):
        means = network[: int(row["layer"]) + 1](tensor(store.adversarial_image(row["attack_id"]))).mean(dim=(0, 2, 3))
        assert row["units"] == pytest.approx(means.tolist(), abs=1e-5) and row["position"] == (row["layer"] == "2")

    page = write_report(store).read_text()
    assert all(title in page for title in ("Decision regions", "layer by layer", "ROC curves"))
    views, table = (
        store.shuffle.filter(attack="bim").collect(),
        pl.read_csv(out / "report/tables/beyond_shuffle_detector.csv"),
    )
    assert table["detection_rate"][0] == pytest.approx((views["predicted"] != views["target"]).mean())
    assert table["false_alarm_rate"][0] == pytest.approx((views["clean_predicted"] != views["label"]).mean())


@pytest.mark.parametrize(
    ("probe", "message"),
    [({"name": "plane"}, "needs two attacks"), ({"name": "activations", "layers": "conv9"}, "unknown layer 'conv9'")],
)
def test_what_cannot_be_probed_is_refused(job, out, probe, message):
    with pytest.raises(InputError, match=message):
        run(job | {"probes": [probe]}, out)
