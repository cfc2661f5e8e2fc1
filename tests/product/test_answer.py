"""The report's first screen, and the tables that go into a paper."""

import re
import shutil
import subprocess

import polars as pl
import pytest

import sweep
from sweep.analyses.answer import Answer
from sweep.analyses.between_jobs import exhibits
from sweep.analyses.formats import to_csv, to_display
from sweep.analyses.labels import short_names
from tests.product.jobs import NETS, run
from tests.product.made_up import cell, fooled, store_of


def attacked(attack, broken, images=range(10), **facts):
    return [cell(at, attack=attack, **facts, **(fooled(at) if at in broken else {})) for at in images]


def test_the_main_table_has_each_attack_and_their_worst_case(out):
    wrong = {"clean_predicted": 1, "status": "misclassified", "success": None}
    cells = [cell(0, attack=name, **wrong) for name in ("pgd", "square")]
    cells += attacked("pgd", {1, 2, 3}, range(1, 10)) + attacked("square", {3, 4}, range(1, 10))
    answer = Answer(store_of(out, job=cells))
    assert answer.table.row(0) == ("job", "m", 10, "90.0%", "60.0%", "70.0%", "at most 50.0%")
    assert answer.table.columns[4:] == ["pgd eps=8/255", "square eps=8/255", "worst case, L∞ 8/255"]
    assert [*answer.sentences()] == [
        "m gets 90.0% of 10 images right. Its robust accuracy is at most 50.0% within L∞ 8/255."
    ]


def test_an_oblivious_attack_or_an_unfinished_one_gives_no_worst_case(out):
    cells = attacked("pgd", {1, 2}) + attacked("pgd", set(), defense="jpeg")
    cells += [*attacked("pgd", {1}, range(9), model="late"), cell(9, model="late", status=None)]
    rows = Answer(store_of(out, job=cells)).table.drop("job", "images").rows()
    assert rows == [
        ("m", "none", "100.0%", "80.0%", "at most 80.0%", None),
        ("m", "jpeg, oblivious", "100.0%", "100.0%", None, "no attack within L∞ 8/255 knew of the defense"),
        ("late", "none", "100.0%", None, None, "unfinished cells"),
    ]


def test_names_are_shortened_only_while_they_stay_apart():
    names = ["timm/resnet18.a1_in1k", "timm/resnet50.a1_in1k", "timm/resnet50.tv_in1k", "hf/google/vit", "net.v2"]
    assert [*short_names(names).values()] == ["resnet18", *names[1:3], "vit", "net.v2"]


def test_two_jobs_are_compared_image_by_image(out):
    store = store_of(out, a=attacked("pgd", {1, 2, 3}), b=attacked("square", {3, 4}, range(2, 12), model="n"))
    counts, images = (each.table for each in exhibits(store.results_by_job.collect(), store.cells))
    assert counts.row(0) == ("a: m", "b: n", "L∞ 8/255", 8, 5, 1, 1, 1, 1.0)
    assert images.select("image", "left_by").rows() == [("2", "the second"), ("4", "the first")]


def test_an_image_with_an_unfinished_attack_is_not_compared(out):
    late = [*attacked("square", {0}, range(4)), *(cell(at, attack="square", status=None) for at in range(4, 10))]
    store = store_of(out, a=attacked("pgd", set(range(10))), b=attacked("bim", set()) + late)
    counts = next(exhibits(store.results_by_job.collect(), store.cells)).table
    assert counts.select("images", "only_by_the_second").row(0) == (4, 3)


def test_many_bounds_in_one_norm_do_not_push_the_other_norm_out(out):
    cells = [row for step in range(1, 11) for row in attacked("pgd", {1}, norm="l2", eps=step / 10)]
    columns = Answer(store_of(out, job=attacked("pgd", {1}) + cells)).table.columns
    assert [name.removeprefix("worst case, ") for name in columns[4:]] == [
        "L∞ 8/255",
        "L2 0.2",
        "L2 0.4",
        "L2 0.6",
        "L2 0.8",
        "L2 1.0",
    ]


def test_a_label_stays_a_heading_of_text():
    table = pl.DataFrame({"pgd_low": ["62.5%"], "pgd_high": ["0.0%"], "=1+1": ["1.0%"]})
    assert to_display(table).row(0) == table.row(0) and to_csv(table).startswith("pgd_low,pgd_high,'=1+1\n")


def test_labels_name_attacks_and_defenses_and_change_no_id(job, out):
    job["attacks"][0] |= {"eps": ["8/255", "32/255"]}
    job["defenses"] = [{"name": "jpeg", "adaptive": True}]
    run(job, out)
    job["attacks"][0]["label"], job["defenses"][0]["label"] = "Ours", "JPEG"
    assert (summary := run(job, out)).computed == 0
    table = Answer(summary.store).table
    assert table.columns[5:7] == ["Ours eps=8/255", "Ours eps=32/255"]
    assert table["defense"].to_list() == ["none", "JPEG, adaptive"]
    assert "JPEG, adaptive" in repr(summary) and "<th>Ours eps=8/255</th>" in summary._repr_html_()


def test_a_jobs_probes_get_their_figures_without_the_papers_claims(job, out):
    page = sweep.report(run(job | {"probes": [{"name": "shuffle"}]}, out)).read_text()
    assert "<h2>Probes</h2>" in page and "claims against" not in page and not re.search(r"<h3>(Table|Figure) ", page)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_every_table_and_figure_compiles_within_a_column(job, out):
    job["models"][0]["name"] = r"a_b & 100% #1 $x^2$ \end{table} <~>"
    job["models"].append({"name": "other", "factory": f"{NETS}:convnet", "args": {"scale": 2}})
    job["attacks"] = [{"name": "bim", "eps": ["2/255", "32/255"], "label": "[Ours] ελΛ ℓ₂"}]
    job["attacks"].append({"name": "simba", "max_queries": 100, "tau": 0.5})
    job["defenses"] = [{"name": "jpeg", "adaptive": [False, True]}]
    folder = sweep.report(run(job, out), paper=[1, 2]).parent
    # A figure's data can have hundreds of rows, which no column holds.
    files = [file for file in folder.glob("tables/*.tex") if file.read_text().count("\n") < 300]
    tables = "".join(rf"\noindent\input{{tables/{file.name}}}\par" for file in files)
    figure = r"\noindent\includegraphics{figures/accuracy_by_eps.pdf}"
    preamble = r"\documentclass{article}\usepackage{booktabs,graphicx}\setlength\textwidth{3.31in}"
    (folder / "paper.tex").write_text(rf"{preamble}\begin{{document}}{tables}{figure}\end{{document}}")
    done = subprocess.run(["pdflatex", "-halt-on-error", "paper.tex"], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0 and "Overfull \\hbox" not in done.stdout, done.stdout[-3000:]
    model_id = sweep.open(out).models.filter(pl.col("model") == "other").collect()["model_id"].item()
    assert all(text in (folder / "tables/main.tex").read_text() for text in (model_id[:12], "steps=5"))
