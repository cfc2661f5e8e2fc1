"""A driver that is killed in the middle of an attack goes on to the rows of an unbroken run."""

import json
import subprocess
import sys

import pytest

import sweep
from sweep.engine.running import Running
from tests.product.jobs import assert_same_rows, results_of, run

OWN = """
import torch
from sweep.testing import nets

def model():
    return nets.InDouble(nets.convnet())

def fgsm(model, images, labels, eps, calls):
    for _ in range(calls):
        loss = torch.nn.functional.cross_entropy(model(images.requires_grad_()), labels)
    return images + eps * torch.autograd.grad(loss, images)[0].sign()
"""
# One process imports everything, and a fork of it runs each job until the store holds part of its work.
KILLER = """
import json, os, signal, sys
from pathlib import Path
import sweep, sweep.driver.run, sweep.engine.worker
from sweep.driver import scheduler

scheduler.SLICE_SECONDS, scheduler.SNAPSHOT_SECONDS, on_reply = 0.005, 1e-9, scheduler.Scheduler._on_reply

def dying(self, worker, reply):
    on_reply(self, worker, reply)
    if worker.queue.lane.attack and (reply.done or worker.rounds_in_turn > 5):
        self._writer.flush()
        if reply.done if name == "theirs" else any((out / "snapshots").glob("*")):
            os.kill(os.getpid(), signal.SIGKILL)

scheduler.Scheduler._on_reply = dying
for name, job in json.loads(sys.argv[2]).items():
    out = Path(sys.argv[1], name)
    if not (child := os.fork()):
        sweep.run(job, out, workers=0)
        os._exit(0)
    assert os.waitpid(child, 0)[1] == signal.SIGKILL, name
"""
ATTACKS = {
    "apgd": {"steps": 30, "restarts": 2},
    "fab": {"steps": 20, "targets": 2},
    "autoattack": {"max_queries": 130},
    "cascade": {},
    "rays": {"max_queries": 150},
    "mi_fgsm": {"steps": 60, "surrogates": ["toy"], "diversity": 0.5},
    "theirs": {"calls": [20, 21]},
}


@pytest.mark.slow
def test_each_goes_on_from_what_the_store_holds(job, tmp_path, monkeypatch):
    (own := tmp_path / "own.py").write_text(OWN)
    job |= {"name": "job", "models": [{"name": "toy", "factory": f"{own}:model"}]}
    jobs = {name: job | {"attacks": [{"name": name, "eps": "1/255", **keys}]} for name, keys in ATTACKS.items()}
    jobs["theirs"]["attacks"][0]["outside"] = f"{own}:fgsm"
    subprocess.run([sys.executable, "-c", KILLER, tmp_path, json.dumps(jobs)], check=True, timeout=300)

    restored, restore = [], Running.restore
    monkeypatch.setattr(Running, "restore", lambda *arguments: restored.append(restore(*arguments)))
    for name, each in jobs.items():
        restored.clear()
        summary = run(each, tmp_path / name)
        assert summary.computed and (summary.already_done if name == "theirs" else restored), name
        assert_same_rows(sweep.open(tmp_path / name).results.collect(), results_of(each, tmp_path / f"{name}-whole"))
