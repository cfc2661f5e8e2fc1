import ast
import re
import shlex
import subprocess
import sys
import tomllib

import pytest
import typer
from polars.testing import assert_frame_equal

import sweep
from sweep.cli import app
from sweep.job.load import load_job
from tests.product.docs import PAGES, blocks, write_examples
from tests.product.jobs import NETS, run

every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@every_page
def test_links_lead_somewhere_and_jobs_and_commands_are_valid(page, tmp_path, monkeypatch):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        assert (target := page.parent / file if file else page).exists(), file
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]

    monkeypatch.chdir(tmp_path)
    write_examples(tmp_path)
    rest = {"images": {"path": "a"}, "train_images": {}, "models": [{"name": "resnet50"}], "attacks": [{"name": "bim"}]}
    assert all(load_job(rest | tomllib.loads(text)).attacks for text in blocks(page, "toml"))

    commands = typer.main.get_command(app).commands
    for text in blocks(page, "sh"):
        for line in re.findall(r'^sweep ((?:[^"\n\\]|\\\n|"[^"]*")*)', text, re.MULTILINE):
            name, *arguments = shlex.split(line.replace("\\\n", ""), comments=True)
            assert commands[name].make_context(name, arguments).params


def test_each_recipe_gives_the_same_answer_in_sql_and_in_polars(job, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run(job | {"seed": 1}, "runs/study")
    job["models"].append({"name": "other", "factory": f"{NETS}:convnet", "args": {"scale": 2}})
    job["attacks"] = [
        {"name": "bim", "eps": ["1/255", "2/255"]},
        {"name": "square", "eps": "4/255", "max_queries": 150},
    ]
    job |= {"defenses": [{"name": "jpeg", "adaptive": [False, True]}], "probes": [{"name": "transfer"}]}
    store, names = run(job, "runs/study").store, {}
    first, *recipes, last = blocks("recipes.md", "python")
    exec(first, names)
    assert len(recipes) == 10
    for sql, code in zip(blocks("recipes.md", "sql"), recipes, strict=True):
        *steps, answer = map(ast.unparse, ast.parse(code).body)
        exec("\n".join(steps), names)
        assert len(expected := eval(answer, names)), code
        assert_frame_equal(store.query(sql), expected, check_row_order=False, check_dtypes=False)
    exec(last, names)
    assert len(names["current"]) == len(store.results.collect()) == len(names["history"]) - 6

    for page in PAGES:
        for sql in re.findall(r'^sweep query \S+ "([^"]*)"', page.read_text(), re.MULTILINE):
            assert store.query(sql).columns


def test_the_python_example_runs_with_no_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(blocks("python.md", "python")[0], names := {})
    assert (names["summary"].computed, names["image"].shape) == (8, (32, 32, 3))
    assert names["network"].training and names["network"][0].weight.requires_grad


@pytest.mark.slow
def test_the_tutorial_runs_as_it_is_written(tmp_path):
    for text in blocks("tutorial.md", "python") + blocks("tutorial.md", "toml"):
        (tmp_path / text.partition("\n")[0].removeprefix("# ")).write_text(text)
    define = f'python() {{ {shlex.quote(sys.executable)} "$@"; }}; sweep() {{ python -m sweep "$@"; }}\n'
    script = define + "".join(blocks("tutorial.md", "sh"))
    done = subprocess.run(["bash", "-ec", script], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "at most" in done.stdout and (tmp_path / "square.png").exists()
    assert (tmp_path / "runs/build/report/tables/main.tex").exists()
    curve = sweep.open(tmp_path / "runs/build").robustness.sort("eps").collect()
    assert curve["clean"][0] > 95 and curve["robust"][0] > curve["robust"][-1]
    rows = sweep.open(tmp_path / "runs/study").results.collect()
    assert len(rows) == 60 * 3 * 3 and rows.filter("success", attack="square", defense="none").height
