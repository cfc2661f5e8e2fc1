"""Who is blamed for a failure: the cell, or its worker. The scheduler is real, and the workers only pretend."""

import itertools
import random
from collections import Counter, deque

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sweep.driver import scheduler
from sweep.driver.pool import Death, Place
from sweep.driver.queues import Queue
from sweep.engine.messages import Failure, JudgeTask, Lane, Outcome, Reply, Verdict

FAULTS = "raises", "gives NaN", "fails every verdict", "dies", "dies loading", "cannot load"


class Pretence:
    """The pool and the progress. A sound worker takes `slowness` times as long to answer as a failing one."""

    def __init__(self, places, bad, fault, poison=(), poison_fault="raises", seed=0, slowness=30, late=0):
        self.places, self.bad, self.fault, self.poison, self.poison_fault = places, bad, fault, poison, poison_fault
        self.random, self.slowness, self.late = random.Random(seed), slowness, late
        self.workers, self.numbers, self.now = {}, itertools.count(), 0
        self.tries, self.notes, self.failed_at = Counter(), [], {}

    def request(self, count):
        self.wanted = count
        for place in self.places:
            if len(self.workers) < count and all(each["place"] != place for each in self.workers.values()):
                due = self.now + (0 if place in self.bad else self.late)
                self.workers[next(self.numbers)] = {"place": place, "held": {}, "orders": deque([None]), "due": due}

    def starting(self):
        joined = sum(None not in each["orders"] for each in self.workers.values())
        return min(len(self.places), max(2, self.wanted)) - joined

    def send(self, worker, order):
        self.workers[worker]["orders"].append(order)

    def receive(self, timeout):
        self.now += 1
        assert self.now < 20_000, "the scheduler is stuck"
        ready = [number for number, each in self.workers.items() if each["orders"] and each["due"] <= self.now]
        return [(number, self.answer(number)) for number in self.random.sample(ready, len(ready))]

    def answer(self, number):
        worker = self.workers[number]
        place, held, order = worker["place"], worker["held"], worker["orders"].popleft()
        if order is None:
            return place
        held |= {task.key: task for task in order.tasks}
        self.tries[place] += len(order.tasks)
        reply = Reply(max_in_flight=16, resident=frozenset(order.lane.models))
        reply.released = [held.popitem()[0] for _ in range(min(order.release, len(held)))]
        guilty = list(held) if place in self.bad else [key for key in held if key in self.poison]
        fault = guilty and (self.fault if place in self.bad else self.poison_fault)
        if not order.seconds and fault not in ("dies loading", "cannot load", "cannot run"):
            return reply
        for key in guilty:
            self.failed_at.setdefault(key, set()).add(place)
        if fault in ("dies", "dies loading"):
            del self.workers[number]
            return Death("it broke")
        if fault in ("raises", "cannot load", "cannot run"):
            reply = Reply(released=reply.released, dropped=list(held), error="it broke")
            reply.cannot_load, reply.cannot_run = fault == "cannot load", fault == "cannot run"
        else:
            for key in held:
                verdict = Failure(key, "it broke") if key in guilty else Verdict(0, 1, [0])
                is_bare = key in guilty and fault == "gives NaN"
                reply.done.append(verdict if is_bare else Outcome(key, [verdict], {}, "pretend"))
        worker["due"] = self.now + (0 if fault else self.random.randint(1, self.slowness))
        held.clear()
        return reply

    def model(self, name):
        return b""

    def count(self, queue, reply, workers):
        pass

    def note(self, text):
        self.notes.append(text)

    def run(self, cells, lanes=1):
        """Gives the cells that failed."""
        done, tasks = [], [JudgeTask(str(number), None, ()) for number in range(cells)]
        shares = [tasks[lane::lanes] for lane in range(lanes)]
        queues = [Queue(Lane(str(lane)), iter(own), len(own), done.append) for lane, own in enumerate(shares)]
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(scheduler, "_POLL_SECONDS", 0.0)
            scheduler.Scheduler(self, self.model, self, self, 600).run(queues)
        assert Counter(each.key for each in done) == Counter(task.key for task in tasks)
        return {each.key for each in done if isinstance(each, Failure) or isinstance(each.verdicts[0], Failure)}


def gpus(count, nodes=1):
    return [Place(f"node {node}", f"GPU {number}") for node in range(nodes) for number in range(count)]


@pytest.mark.parametrize("fault", FAULTS)
def test_with_one_worker_of_eight_always_failing_every_cell_finishes(fault):
    pool = Pretence(places := gpus(8), places[:1], fault)
    assert not pool.run(5000, lanes=4)
    assert 0 < pool.tries[places[0]] < 150
    retired = [note.partition(": ")[2] for note in pool.notes if "retired" in note]
    assert retired == ["GPU 0 of node 0"]


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("cells", [1, 200])
def test_a_bad_worker_that_starts_long_before_the_others_fails_nothing(fault, cells):
    assert not Pretence(gpus(2), gpus(1), fault, late=500).run(cells)


@pytest.mark.parametrize("fault", FAULTS)
def test_the_workers_of_a_bad_node_do_not_confirm_one_another(fault):
    assert not Pretence(gpus(4, nodes=2), gpus(4), fault).run(500, lanes=2)


@given(
    st.integers(2, 5),
    st.booleans(),
    st.sampled_from(FAULTS),
    st.sets(st.integers(0, 59).map(str), max_size=6),
    st.sampled_from(FAULTS[:4]),
    st.integers(1, 3),
    st.integers(0, 999),
)
def test_exactly_the_guilty_cells_fail_and_no_sound_worker_is_retired(size, has_bad, fault, poison, kind, lanes, seed):
    pool = Pretence(places := gpus(size), places[:has_bad], fault, poison, kind, seed, slowness=5)
    assert pool.run(60, lanes) == poison
    assert all(len(pool.failed_at[key]) >= 2 for key in poison if size - has_bad >= 2)
    assert all(has_bad and "GPU 0" in note for note in pool.notes if "retired" in note)


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize("fault", [*FAULTS, "cannot run"])
def test_what_fails_everywhere_ends_and_retires_nobody(fault, size):
    pool = Pretence(gpus(size), [], None, set(map(str, range(40))), fault)
    assert len(pool.run(40)) == 40 and not any("retired" in note for note in pool.notes)
    assert fault != "cannot run" or pool.tries.total() <= size
