"""Random kills during one sweep, whose rows must then be those of a calm run: `python -m tests.cluster.soak`."""

import argparse
import contextlib
import math
import os
import random
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path

import numpy as np
import polars as pl
import psutil
from pyarrow import dataset

import sweep
from sweep.store.parts import scan
from tests.cluster.nodes import ADDRESS, Nodes, working_actors
from tests.cluster.s3 import s3_server
from tests.product.jobs import NETS, assert_same_rows, run, toy_images, wait_until, write_job

ROWS_A_REPEAT = 6 * 21 * 5  # images, attacks, and defenses with none
_KEYS = {"adversarial_images": ["attack_id"], "clean_images": ["clean_id"], "traces": ["attack_id", "queries"]}


def slow_job(folder):
    """Short cells that keep rows coming, and long ones that outlive snapshots."""
    (folder / "input").mkdir()
    (folder / "input/nets.py").write_text(NETS.read_text())
    np.savez(folder / "input/toys.npz", images=toy_images(6))
    hard = {"target": "random", "tau": 1 - 1e-15}
    return {
        "images": {"path": str(folder / "input/toys.npz")},
        "models": [{"name": "slow", "factory": f"{folder}/input/nets.py:Slow", "backend": "torch"}],
        "attacks": [
            {"name": "square", "max_queries": list(range(5, 105, 5)), **hard},
            {"name": "ea", "max_queries": 1000, **hard},
        ],
        "defenses": [{"name": "median"}, {"name": "bit_squeeze", "bits": [2, 4, 6]}],
    }


class PlainReader(threading.Thread):
    """Knows nothing of the journal, and must never see a bad file, a doubled row or fewer rows than before."""

    def __init__(self, out):
        super().__init__(daemon=True)
        self.out, self.polls, self.rows, self.faults, self.stopped = out, 0, 0, [], threading.Event()

    def run(self):
        while not self.stopped.wait(0.3):
            try:
                ids = dataset.dataset(f"{self.out}/results").to_table().column("task_id").to_pylist()
                assert len(set(ids)) == len(ids) >= self.rows
                self.polls, self.rows = self.polls + 1, len(ids)
            except Exception as error:
                if self.polls:
                    self.faults.append(repr(error))


class Soak:
    def __init__(self, folder, out, nodes, rows):
        self.folder, self.out, self.nodes = folder, out, nodes
        self.job = slow_job(folder) | {"repeats": math.ceil(rows / ROWS_A_REPEAT)}
        self.driver, self.log = None, (folder / "log").open("a")

    def start(self, die_at=0):
        path = write_job(self.job, self.folder / "input/soak.toml")
        command = [sys.executable, "-m", "tests.cluster.mortal", "run", path, "--out", self.out]
        command = self.nodes.on([*command, "--address", ADDRESS]) if self.nodes else [*command, "--workers", "2"]
        environment = (self.nodes.environment if self.nodes else os.environ) | {
            "DIE_AT_WRITE": str(die_at),
            "SLOW_WHILE_EXISTS": str(self.folder / "slow"),
        }
        self.driver = subprocess.Popen(command, env=environment, stdout=self.log, stderr=self.log)

    def actors(self):
        """Keeps a driver going, with more to do whenever it has finished."""
        if self.driver is None or self.driver.poll() is not None:
            assert self.driver is None or self.driver.returncode in (0, 1, -9), (self.folder / "log").read_text()
            self.job["repeats"] += self.driver is not None and self.driver.returncode == 0
            self.start()
        with contextlib.suppress(psutil.Error):
            return self.nodes.actors() if self.nodes else working_actors(psutil.Process(self.driver.pid).children(True))

    def kill(self, kind, luck):
        if kind == "write":
            while True:
                self.stop()
                self.start(die_at=luck.randint(1, 30))
                if self.driver.wait(200) == -9:
                    return
                self.job["repeats"] += 1
        wait_until(self.actors)
        time.sleep(luck.choice([0, 0.3, 0.6, 1, 2.5]) * luck.uniform(0.8, 1))
        while not (actors := self.actors()):
            time.sleep(0.05)
        if kind == "driver":
            self.stop()
        elif kind == "actor":
            luck.choice(actors).kill()
        else:
            self.nodes.kill(luck.choice(self.nodes.workers))
            self.nodes.add()

    def stop(self):
        if self.driver:
            self.driver.kill()
            self.driver.wait()


def soak(kills, seed, *, on_s3, rows=1):
    luck = random.Random(seed)
    kinds = ["actor", "driver", "write"] if on_s3 else ["actor", "node", "actor", "driver", "write"]
    kinds = [kind for _ in range(kills) for kind in luck.sample(kinds, len(kinds))][:kills]
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (folder / "slow").touch()
        out = f"{stack.enter_context(s3_server())}/soak" if on_s3 else str(folder / "store")
        nodes = None if on_s3 else Nodes(folder / "input", environment={"SLOW_WHILE_EXISTS": str(folder / "slow")})
        victim = Soak(folder, out, nodes, rows)
        if nodes:
            stack.enter_context(nodes).add(), nodes.add()
        stack.callback(victim.stop)
        (reader := PlainReader(out)).start()
        stack.callback(reader.stopped.set)
        seconds = Counter()
        for number, kind in enumerate(kinds):
            start, due = time.monotonic(), int(0.9 * rows * number / kills)
            # The kills are spread over the rows, or the sweep would do most of its work after the last one.
            wait_until(lambda due=due: reader.rows >= due or (victim.actors() and reader.rows >= due), 300)
            victim.kill(kind, luck)
            seconds[kind] += time.monotonic() - start
        rows_under_fire = reader.rows
        (folder / "slow").unlink()
        # A cell whose worker was killed three times is an error, which one more run puts right.
        if victim.driver.wait(300):
            victim.start()
            assert victim.driver.wait(300) == 0, (folder / "log").read_text()

        store, calm = sweep.open(out), run(victim.job, folder / "calm").store
        assert_same_rows(pl.from_arrow(dataset.dataset(f"{out}/results").to_table()), calm.results.collect())
        for table, key in _KEYS.items():
            assert scan(store.layout, table).sort(key).collect().equals(scan(calm.layout, table).sort(key).collect())
        assert reader.polls and not reader.faults, reader.faults
        assert (total := len(calm.results.collect())) >= rows and not store.layout.listing("damaged")
        return {
            "kills": dict(Counter(kinds)),
            "seconds": {kind: round(each) for kind, each in seconds.items()},
            "rows": total,
            "rows by the last kill": rows_under_fire,
            "polls": reader.polls,
        }


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--rows", type=int, default=10_000, help="at least")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--s3", action="store_true", help="a store on MinIO and Ray on this machine, not a cluster")
    arguments = parser.parse_args()
    print(soak(arguments.kills, arguments.seed, on_s3=arguments.s3, rows=arguments.rows))
