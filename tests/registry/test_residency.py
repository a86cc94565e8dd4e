"""The manager's decisions, against a simulated Ray and simulated ingresses."""

import math
import random
from collections import defaultdict

import pytest

from serve_app.planning.eviction import Resources
from serve_app.registry.reports import Report, Use
from serve_app.registry.residency import Replicas, Residency
from tests.support.revisions import revision

TICK_S = 0.25


class SimulatedIngress:
    def __init__(self, name):
        self.name = name
        self.version = 0
        self.phases = {}
        self.waiting = defaultdict(list)  # by key: (arrival, duration)
        self.running = defaultdict(list)  # by key: when each ends
        self.used_at = defaultdict(lambda: -math.inf)


class World:
    """Time passes in ticks. An ingress hears from the manager, and reports, only in some."""

    def __init__(self, revisions, room, seed=0, sync_chance=1.0):
        self.now = 0.0
        self.residency = Residency(room, lambda: self.now)
        self.residency.serve(revisions)
        self.ingresses = [SimulatedIngress("i"), SimulatedIngress("j")]
        self.deployed = {}
        self.gone_at = {}
        self.most_deployed = 0
        self.waits = []
        self.random = random.Random(seed)
        self._sync_chance = sync_chance

    def ask(self, key, seconds=1.0, ingress=0):
        self.ingresses[ingress].waiting[key].append((self.now, seconds))

    def run(self, seconds):
        for _ in range(round(seconds / TICK_S)):
            self.now += TICK_S
            for ingress in self.ingresses:
                self._run_jobs(ingress)
                if self.random.random() < self._sync_chance:
                    self._sync(ingress)
            self._step()

    def _run_jobs(self, ingress):
        for key, jobs in ingress.waiting.items():
            while jobs and ingress.phases.get(key) == "open":
                arrival, duration = jobs.pop(0)
                self.waits.append(self.now - arrival)
                ingress.running[key].append(self.now + duration)
        for key, ends in ingress.running.items():
            if ends:
                assert key in self.deployed and key not in self.gone_at, "evicted under a job"
                ingress.used_at[key] = self.now
            ends[:] = [end for end in ends if end > self.now]

    def _sync(self, ingress):
        uses = {}
        for key in {*ingress.waiting, *ingress.running}:
            waited_s = self.now - ingress.waiting[key][0][0] if ingress.waiting[key] else None
            uses[key] = Use(len(ingress.running[key]), waited_s, self.now - ingress.used_at[key])
        self.residency.reports.record(Report(ingress.name, self.now, ingress.version, uses))
        ingress.version = self.residency.version
        ingress.phases = self.residency.phases

    def _step(self):
        for key in [key for key, moment in self.gone_at.items() if moment <= self.now]:
            del self.deployed[key], self.gone_at[key]
        actions = self.residency.step(self.deployed)
        self.deployed |= {started.key: Replicas() for started in actions.deploy}
        self.gone_at |= dict.fromkeys(actions.delete, self.now + 1)
        self.most_deployed = max(self.most_deployed, len(self.deployed))


def sleepers(keys):
    return [revision(key, memory=1) for key in keys]


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(
    ("need", "room"), [("memory", Resources(memory=1)), ("gpus", Resources(1))]
)
def test_five_take_turns_in_room_for_two(need, room, seed):
    world = World([revision(key, **{need: 0.5}) for key in "abcde"], room, seed, sync_chance=0.6)
    for _ in range(200):
        world.ask(
            world.random.choice("abcde"), world.random.uniform(0, 6), world.random.randrange(2)
        )
        world.run(world.random.choice([0.25, 0.5, 2]))
    world.run(100)
    assert (len(world.waits), world.most_deployed) == (200, 2)
    assert max(world.waits) < 90


def test_a_model_that_is_never_idle_still_gives_way_and_gets_its_turn_again():
    world = World(sleepers("ab"), Resources(memory=1))
    for _ in range(120):
        world.ask("a", seconds=3)
        world.ask("b", seconds=3, ingress=1)
        world.run(1)
    assert len(world.waits) > 200
    assert (max(world.waits) < 25, world.most_deployed) == (True, 1)


def test_the_least_recently_used_at_any_ingress_leaves():
    world = World(sleepers("abc"), Resources(memory=2))
    for key, ingress in [("a", 0), ("b", 0), ("a", 1), ("c", 0)]:
        world.ask(key, ingress=ingress)
        world.run(5)
    assert set(world.deployed) == {"a", "c"}
    assert world.residency.is_settled


def test_a_replaced_model_stays_until_its_jobs_have_ended():
    old, new = (revision(key, min_replicas=1) for key in ("old", "new"))
    world = World([old], Resources())
    world.ask("old", seconds=30)
    world.run(2)
    world.residency.serve([new])
    world.run(25)
    assert set(world.deployed) == {"old", "new"}
    world.run(15)
    assert set(world.deployed) == set(world.residency.residents) == {"new"}


@pytest.mark.parametrize(("room", "side_by_side"), [(2, True), (1, False)])
def test_a_successor_displaces_its_predecessor_only_where_it_must(room, side_by_side):
    old, new = (revision(key, min_replicas=1, gpus=1) for key in ("old", "new"))
    world = World([old], Resources(gpus=room))
    world.run(5)
    residency = world.residency
    predecessor = residency.residents["old"]
    successor = residency.add(new)
    successor.trials = 1
    predecessor.is_displaced = residency.needs_room_of(successor, predecessor)
    world.run(5)
    assert set(world.deployed) == ({"old", "new"} if side_by_side else {"new"})

    successor.trials = 0  # it has failed
    predecessor.is_displaced = False
    residency.serve([old])
    world.run(10)
    assert (set(world.deployed), world.most_deployed) == ({"old"}, room)


@pytest.mark.parametrize(("job_s", "deployed"), [(1, set()), (30, {"a"})])
def test_a_model_that_is_told_to_sleep_does_so_only_if_it_is_idle(job_s, deployed):
    world = World(sleepers("a"), Resources(memory=1))
    world.ask("a", job_s)
    world.run(5)
    world.residency.residents["a"].is_dismissed = True
    world.run(60)
    assert set(world.deployed) == deployed


def test_a_new_manager_adopts_what_runs_and_a_model_that_has_failed_takes_no_room():
    world = World(sleepers("ab"), Resources(memory=1))
    world.deployed["a"] = Replicas()
    world.run(5)
    assert world.residency.phases == {"a": "open", "b": "asleep"}
    world.deployed["a"] = Replicas(has_failed=True)
    world.ask("b")
    world.run(2)
    assert world.residency.phases == {"a": "open", "b": "open"}


def test_an_ingress_that_has_died_holds_no_model_for_good():
    world = World(sleepers("ab"), Resources(memory=1))
    world.ask("a", seconds=1000, ingress=1)
    world.run(5)
    del world.ingresses[1]
    world.ask("b")
    world.run(20)
    assert set(world.deployed) == {"b"}
