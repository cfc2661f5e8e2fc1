import json

import pytest

from sweep import InputError
from sweep.job.load import bundled_jobs, load_job
from tests.product.jobs import run, write_job


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("sede=1", "unknown key 'sede'; the nearest is 'seed'"),
        ("images.cout=1", "images: unknown key 'cout'; the nearest is 'count'"),
        ("images.fit=sqash", "images.fit: unknown value 'sqash'; the nearest is 'squash'"),
        ("images.count=0", "images.count: must be greater than or equal to 1"),
        ("images.min_confidence=0.5", 'min_confidence needs select = "correct-on-all"'),
        ("images.path=nowhere", "nowhere does not exist"),
        ("models.0.wieghts=a", "models[0]: unknown key 'wieghts'; the nearest is 'weights'"),
        ("models.0.mean=[0.5]", "give both mean and std"),
        ("attacks.0.name=bmi", "attacks[0]: unknown name 'bmi'; the nearest is 'bim'"),
        ("attacks.0.stepz=3", "attacks[0]: unknown key 'stepz'; the nearest is 'steps'"),
        ("attacks.0.eps=8", 'eps: 8 is above 1, and pixels are in [0, 1]; did you mean "8/255"?'),
        ("attacks.0.eps=0.001", "eps: 0.001 is too small to change an 8-bit image"),
        ("attacks.0.eps=nan", "eps: must be a finite number"),
        ("attacks.0.eps=8/0", "must be a number or a fraction"),
        ("attacks.0.eps=[]", "eps: must not be empty"),
        ("attacks.0.alpha=0.0001", "alpha: 5 steps of 0.0001 are too small to change an 8-bit image"),
        ("attacks.0.steps=2.5", "steps: must be a whole number"),
        ("attacks.0.tau=1", "attacks[0].tau: must be less than 1"),
        ("attacks.0.target=7", "class 7 is out of range"),
        ("attacks.0.target=manifest", "no value in a manifest's target column"),
        ('attacks.0.models=["tyo"]', "unknown model or tag 'tyo'; the nearest is 'toy'"),
        ('defenses=[{name="jpeg", quality=0}]', "defenses[0]: quality: must be at least 1"),
        ('defenses=[{name="jpeg", attacks="ea"}]', "unknown attack 'ea'"),
    ],
)
def test_a_mistake_is_named_before_anything_starts(job, out, tmp_path, override, message):
    path = write_job(job, tmp_path / "study.toml")
    with pytest.raises(InputError) as error:
        run(path, out, overrides=[override])
    assert str(error.value).startswith(path) and message in str(error.value)
    assert not out.exists()


def test_a_job_past_the_limit_is_refused(job, out):
    job["repeats"], job["attacks"][0]["steps"] = 100_000, list(range(1, 50))
    with pytest.raises(InputError, match="the limit is 20,000,000"):
        run(job, out)


@pytest.mark.parametrize("count", [2**31, 2**63, 10**30])
def test_a_count_beyond_any_set_takes_every_image(job, out, count):
    assert run(job | {"images": job["images"] | {"count": count}}, out).computed == 6


def test_lists_make_a_grid_and_defaults_follow_eps(job):
    job["attacks"] = [{"name": "bim", "eps": ["4/255", "8/255"], "steps": [2, 5], "target": ["random", 1]}]
    choices = load_job(job).attacks
    assert len(choices) == 8
    assert {(round(each.settings.alpha * 255, 6), each.settings.steps) for each in choices} == {
        (2, 2), (1, 5), (4, 2), (2, 5),
    }  # fmt: skip


@pytest.mark.parametrize(
    ("given", "limits"),
    [({}, (None, 103_000)), ({"max_queries": 1e5}, (100_000, None)), ({"iterations": 3}, (None, 3))],
)
def test_naming_one_budget_lifts_the_other(job, given, limits):
    job["attacks"] = [{"name": "ea", **given}]
    params = json.loads(load_job(job).attacks[0].settings.canonical())
    assert (params["max_queries"], params["iterations"]) == limits


def test_a_file_from_notepad_reads_as_a_clean_one(job, tmp_path):
    job["images"]["path"] = "sub\\toys.npz"
    path = tmp_path / "study.toml"
    write_job(job, path)
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    loaded = load_job(path)
    assert (loaded.name, loaded.path(loaded.file.images.path)) == ("study", tmp_path / "sub" / "toys.npz")
    path.write_text('name = "é"', encoding="utf-16")
    with pytest.raises(InputError, match="save it again as UTF-8"):
        load_job(path)


def test_capitals_and_windows_paths_read_as_the_clean_file(tmp_path):
    text = """
[Images]
Path = {}
Select = "Correct-On-All"
[[Models]]
Name = "Mine"
Factory = "nets.py:Build"
Args = {{Width = 3}}
[[attacks]]
NAME = "BIM"
Target = {{Cat = "Dog"}}
"""
    for spelling in (r"'Photos\new\Users'", r'"Photos\\new\\Users"', '"Photos/new/Users"'):
        (tmp_path / "study.toml").write_text(text.format(spelling))
        loaded = load_job(tmp_path / "study.toml")
        assert loaded.path(loaded.file.images.path) == tmp_path / "Photos/new/Users"
    (tmp_path / "share.toml").write_text(text.format(r"'\\server\share'"))
    assert load_job(tmp_path / "share.toml").file.images.path == r"\\server\share"
    (model,), (attack,) = loaded.models, loaded.attacks
    assert (model.name, model.args, attack.attack.name, attack.target) == ("Mine", {"Width": 3}, "bim", {"Cat": "Dog"})


@pytest.mark.parametrize("path", [r"photos\new", r"C:\Users\me", r"\\nas\backup", r"é\\data\train", "photos\\"])
def test_a_windows_path_in_double_quotes_is_refused_with_its_line_and_the_fix(path, tmp_path):
    for text in (f'[images]\npath = "{path}"\n', f'[[models]]\nargs = {{files = ["{path}"]}}'):
        (tmp_path / "study.toml").write_text(text, encoding="utf-8")
        with pytest.raises(InputError, match=r"(?s)study\.toml: line 2 .* in single quotes"):
            load_job(tmp_path / "study.toml")
    with pytest.raises(InputError, match=r"(?s)^--set images\.path=.* in single quotes"):
        load_job("demo", [f'images.path="{path}"'])
    for spelling in (path, f"'{path}'"):
        assert load_job("demo", [f"images.path={spelling}"]).file.images.path.endswith(path)


def test_other_mistakes_of_syntax_name_their_line_and_a_line_break_can_be_meant(tmp_path):
    (tmp_path / "study.toml").write_text("[[attacks]]\n\neps = 8/255\nsteps = 2")
    with pytest.raises(InputError, match=r'(?s)line 3 is not valid TOML: eps = 8/255.*eps = "8/255"'):
        load_job(tmp_path / "study.toml")
    (tmp_path / "study.toml").write_text("seed =\xa03", encoding="utf-8")
    with pytest.raises(InputError, match=r"(?s)line 1 .*xa03.*invisible character"):
        load_job(tmp_path / "study.toml")
    assert load_job("demo", [r'name="two\u000Alines"']).name == "two\nlines"


def test_a_path_given_with_set_is_relative_to_the_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    loaded = load_job("demo", ["images.path=2024", "models.timm/mobilenetv2_100.ra_in1k.size=96"])
    assert loaded.path(loaded.file.images.path) == tmp_path / "2024"
    assert [model.size for model in loaded.file.models] == [None, [96]]


@pytest.mark.parametrize("name", bundled_jobs())
def test_bundled_jobs_are_valid(name):
    assert load_job(name).attacks
