"""The driver's scheduling, with real workers in this process."""

import dataclasses
import itertools
import pickle
from collections import Counter

import pytest
import torch

from sweep import InputError
from sweep.attacks.ea import Ea, EaSettings
from sweep.defenses.base import NoDefense
from sweep.driver import scheduler
from sweep.driver.options import WorkerOptions
from sweep.driver.pool import Death, Place
from sweep.driver.queues import Queue
from sweep.driver.ray_pool import Resources, plan_resources
from sweep.engine import model_cache
from sweep.engine.messages import Failure, JudgeTask, Lane
from sweep.engine.worker import Worker
from sweep.kernels.errors import CannotRun
from sweep.models.classifier import Classifier
from sweep.testing.harness import essence, pictures, runner_for, tasks_for
from tests import nets

GIB = 2**30


class Cluster:
    """The pool, the writer and the progress in one. `fault` may turn an order into a Death, or into silence."""

    def __init__(self, size, fault=lambda worker, order: None, network=nets.convnet, patience=600):
        self.size, self.fault, self.network, self.patience = size, fault, network, patience
        self.workers, self.orders, self.events, self.numbers = {}, [], [], itertools.count()
        self.slots = {}
        self.queries, self.released, self.loads, self.dismissed = Counter(), 0, 0, 0
        self.snapshots, self.notes, self.wanted = {}, [], []

    def request(self, count):
        self.wanted.append(count)
        while len(self.workers) < min(count, self.size):
            slot = min(set(range(self.size)) - {self.slots[number] for number in self.workers})
            self.slots[number := next(self.numbers)] = slot
            self.workers[number] = Worker("cpu")
            self.events.append((number, Place("node", str(slot))))

    def starting(self):
        return min(2, self.size) - len(self.workers) + len(self.events)

    def shortage(self):
        return "there is none"

    def send(self, worker, order):
        self.orders.append((worker, order))

    def receive(self, timeout):
        if self.events or not self.orders:
            events, self.events = self.events, []
            return events
        worker, order = self.orders.pop(0)
        if fault := self.fault(worker, order):
            self.orders = [each for each in self.orders if each[0] != worker]
            if fault == "hang":
                self.send = lambda to, order: to == worker or self.orders.append((to, order))
                return []
            del self.workers[worker]
            return [(worker, fault)]
        reply = self.workers[worker].work(pickle.loads(pickle.dumps(order)))
        self.queries[worker] += reply.queries
        self.released += len(reply.released)
        return [(worker, reply)]

    def stop(self, worker):
        self.dismissed += 1
        del self.workers[worker]

    def model(self, name):
        self.loads += 1
        return pickle.dumps(Classifier(self.network(), [0], [1], allows_fast_backend=self.network is nets.convnet))

    def save_snapshot(self, key, snapshot):
        self.snapshots[key] = snapshot

    def saved_snapshot(self, key):
        return self.snapshots.get(key)

    def count(self, queue, reply, workers):
        self.notes += reply.notes

    def note(self, text):
        self.notes.append(text)

    def run(self, budgets, images=None):
        tasks = tasks_for(runner_for(), pictures(len(budgets)) if images is None else images, None, tau=1 - 1e-15)
        tasks = [
            dataclasses.replace(task, settings=EaSettings(max_queries=budget), defenses=(NoDefense(),))
            for task, budget in zip(tasks, budgets, strict=True)
        ]
        done = []
        queue = Queue(Lane("toy", Ea), iter(tasks), len(tasks), done.append)
        scheduler.Scheduler(self, self.model, self, self, self.patience).run([queue])
        return sorted(done, key=lambda result: result.key)


@pytest.fixture(autouse=True)
def short_slices(monkeypatch):
    monkeypatch.setattr(scheduler, "SLICE_SECONDS", 0.01)
    monkeypatch.setattr(scheduler, "_POLL_SECONDS", 0.0)


def test_a_long_tail_is_spread_with_no_query_repeated_and_no_result_changed():
    budgets, cluster = [20_000, 1, 20_000, 20_000, 1, 1], Cluster(2)
    shared, alone = cluster.run(budgets), Cluster(1).run(budgets)
    assert [essence(each.run) for each in shared] == [essence(each.run) for each in alone]
    assert cluster.released and min(cluster.queries.values()) > 10_000
    # Only a round that was under way when its cell moved is played again.
    assert cluster.queries.total() <= sum(budgets) + 150 * cluster.released


def test_long_cells_take_turns_near_the_end_with_no_result_changed(monkeypatch):
    monkeypatch.setattr(scheduler, "TURN_SECONDS", 0.0)
    cluster = Cluster(2)
    shared, alone = cluster.run([20_000] * 3), Cluster(1).run([20_000] * 3)
    assert [essence(each.run) for each in shared] == [essence(each.run) for each in alone]
    assert set(cluster.snapshots) == {"0", "1", "2"}


def failures(done):
    return {each.key: each.message for each in done if isinstance(each, Failure)}


def on_task(key, fault):
    """Once a worker that was given the task is told to work."""
    given = set()

    def strike(worker, order):
        given.update(worker for task in order.tasks if task.key == key)
        return fault if worker in given and order.seconds else None

    return strike


def test_a_task_that_kills_its_worker_fails_alone():
    done = Cluster(2, on_task("3", Death("poisoned"))).run([300] * 8)
    assert len(done) == 8 and failures(done) == {"3": "its worker died 3 times: poisoned"}


def test_a_task_that_hangs_its_worker_fails_alone():
    done = Cluster(1, on_task("1", "hang"), patience=1).run([300] * 4)
    assert len(done) == 4 and list(failures(done)) == ["1"] and "did not answer for 1 s" in done[1].message


def test_nodes_that_leave_are_held_against_no_task():
    orders = itertools.count(1)
    leaving = Cluster(1, lambda *_: Death("gone", with_its_node=True) if next(orders) in range(2, 22, 2) else None)
    assert [essence(each.run) for each in leaving.run([900])] == [essence(each.run) for each in Cluster(1).run([900])]
    assert sum("gone" in note for note in leaving.notes) == 10


class Fussy(nets.Spy):
    def __init__(self):
        super().__init__(nets.convnet())

    def forward(self, images):
        if (images[:, :, 0] > 0.9).flatten(1).all(dim=1).any():
            raise ValueError("a white row")
        return self.network(images)


def test_an_image_that_makes_the_model_raise_fails_alone():
    images = pictures(20)
    images[0, :, 0] = images[11, :, 0] = 255
    done = Cluster(2, network=Fussy).run([300] * 20, images)
    assert len(done) == 20 and failures(done) == dict.fromkeys(["0", "11"], "ValueError: a white row")


class Cramped(Fussy):
    """Its memory runs short once its batch size has been tuned."""

    def forward(self, images):
        if len(images) > 2 and images[0].ne(images[1]).any():
            raise torch.OutOfMemoryError("CUDA out of memory")
        return self.network(images)


def test_running_out_of_memory_shrinks_the_batch_and_goes_on():
    cluster = Cluster(1, network=Cramped)
    assert [each.run.queries for each in cluster.run([300] * 4)] == [300] * 4
    assert "out of memory, so batches were made smaller" in cluster.notes


def test_running_out_of_memory_first_unloads_idle_models():
    kept, pickles = model_cache.ModelCache(torch.device("cpu")), {name: Cluster(1).model(name) for name in "ab"}
    runner = [kept.get([name], pickles, (3, 12, 12)) for name in "ab"][1][0]
    assert (kept.free_memory(["b"]), set(kept.runners), runner.memory_share) == ("idle models were unloaded", {"b"}, 1)


def test_a_quantised_model_is_refused_on_any_device_but_a_cpu():
    classifier = Classifier(torch.nn.Sequential(nets.convnet(), torch.ao.nn.quantized.DeQuantize()), [0], [1])
    with pytest.raises(CannotRun, match="--device cpu"):
        model_cache.ModelCache(torch.device("meta")).get(["toy"], {"toy": pickle.dumps(classifier)}, (3, 12, 12))


@pytest.mark.parametrize("crashes", [False, True])
def test_a_model_that_cannot_be_loaded_fails_its_lane_without_a_try_for_each_cell(crashes):
    cluster = Cluster(2, lambda *_: crashes and Death("crashed"))
    cluster.model = lambda name: cluster.notes.append("load") or b"no pickle"
    assert len(failures(cluster.run([300] * 100))) == 100 and cluster.notes.count("load") < 10


def test_a_request_that_is_never_met_is_reported():
    with pytest.raises(InputError, match=r"no worker has started in 0\.1 s .*there is none"):
        Cluster(0, patience=0.1).run([1])


def test_demand_follows_the_work_and_idle_workers_are_given_back(monkeypatch):
    monkeypatch.setattr(scheduler, "IDLE_SECONDS", 0.02)
    cluster = Cluster(4)
    cluster.run([20_000, 1, 1, 1, 1, 1])
    assert cluster.wanted[0] == 6 and 1 in cluster.wanted and (cluster.dismissed, len(cluster.workers)) == (3, 1)


def test_thirty_models_share_room_for_ten_with_few_loads(monkeypatch):
    monkeypatch.setattr(model_cache, "_CPU_BYTES", 10.5 * model_cache._COPIES * len(Cluster(1).model("")))
    cluster, done = Cluster(1), []
    driver = scheduler.Scheduler(cluster, cluster.model, cluster, cluster, 600)
    for _ in range(2):
        names = [str(number) for _ in range(3) for number in range(30)]
        tasks = [[JudgeTask(str(place), pictures(1)[0], (NoDefense(),))] for place in range(90)]
        driver.run([Queue(Lane(name), iter(own), 1, done.append) for name, own in zip(names, tasks, strict=True)])
    assert len(done) == 180 and not failures(done) and cluster.loads == 30 + 20


@pytest.mark.parametrize(
    ("nodes", "options", "tasks", "resources", "count"),
    [
        ([{"CPU": 32, "GPU": 4}, {"CPU": 8, "GPU": 1}], WorkerOptions(), 100, Resources(0, 1), 5),
        ([{"CPU": 0}], WorkerOptions(device="gpu"), 100, Resources(0, 1), 0),
        ([{"CPU": 8, "memory": 64 * GIB}], WorkerOptions(), 100, Resources(1, 0, 3 * GIB), 8),
        ([{"CPU": 8, "memory": 64 * GIB}], WorkerOptions(), 2, Resources(4, 0, 3 * GIB), 2),
        ([{"CPU": 0}], WorkerOptions(), 100, Resources(1, 0, 3 * GIB), 0),
        ([{"CPU": 8, "memory": 7 * GIB}], WorkerOptions(), 100, Resources(4, 0, 3 * GIB), 2),
        ([{"CPU": 8, "GPU": 1, "memory": 64 * GIB}], WorkerOptions(workers=1, device="cpu"), 100, Resources(8, 0), 1),
    ],
)
def test_what_an_actor_reserves(nodes, options, tasks, resources, count):
    assert (plan_resources(nodes, options, tasks), resources.count_on(nodes)) == (resources, count)
