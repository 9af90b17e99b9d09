"""A reload's change of the workers, with the reconciler and no Ray."""

import itertools

import pytest
from msgspec.structs import replace

from tokenyard.deploy.planning.plan import Delays, Plan, Pool
from tokenyard.deploy.supervisor.reconciler import Reconciler, Retire, Start
from tokenyard.deploy.supervisor.rollout import Rollout
from tokenyard.protocol.errors import SetupError
from tokenyard.worker.settings import EngineSettings


def pool(folder, size=1, name="model"):
    return Pool(name, "both", size, EngineSettings(folder), max_waiting=8, tokenizer=f"tokenizer of {folder}")


def plan(*pools):
    return Plan(list(pools), 0, Delays(10, 300), None, "default")


class Machine:
    """Carries out a reconciler's decisions, on a machine with so many GPUs. A worker takes one, and one second."""

    def __init__(self, running, gpus):
        numbers = itertools.count()
        self.reconciler = Reconciler(running.pools, lambda _: f"w{next(numbers)}", self._fits_without)
        self.running, self.gpus = running, gpus
        self.serving, self.waiting, self.rollout, self.now_s = {}, {}, None, 0
        self.fewest = gpus  # the fewest workers that there have been at once
        self.tick()

    @property
    def folders(self):
        return sorted(each.engine.folder for each in self.serving.values())

    def tick(self):
        self.now_s += 1
        if self.rollout:
            self.rollout.tick(self.now_s)
        for decision in self.reconciler.decide(self.now_s):
            match decision:
                case Start(worker, new):
                    self.waiting[worker] = new
                case Retire(worker):
                    del (self.waiting if worker in self.waiting else self.serving)[worker]
                    self.reconciler.ended(worker, self.now_s)
                    self.fewest = min(self.fewest, len(self.serving))
        for worker in list(self.waiting)[: self.gpus - len(self.serving)]:
            self.serving[worker] = new = self.waiting.pop(worker)
            self.reconciler.placed(worker, "node")
            self.reconciler.loaded(worker, self.now_s)
            self.reconciler.reported(worker, new.engine.folder, 100, False, new.tokenizer)
        for worker in self.serving:
            self.reconciler.listening(worker, self.now_s)

    def run_until(self, condition):
        for _ in range(200):
            self.tick()
            if condition():
                return
        raise AssertionError("the rollout is stuck")

    def try_out(self, proposed):
        self.rollout = Rollout(self.reconciler, self.running, proposed)
        self.rollout.start_trial()
        self.run_until(self.rollout.trial_passed)

    def reload(self, proposed):
        self.try_out(proposed)
        self.rollout.roll()
        self.run_until(self.rollout.finished)
        self.running = proposed
        return self.rollout.summary

    def _fits_without(self, _, gone):
        return sum(worker not in gone for worker in self.serving) < self.gpus


@pytest.mark.parametrize(("gpus", "kept"), [(4, 3), (3, 2)], ids=["a spare GPU", "none"])
def test_new_weights_replace_the_workers_one_at_a_time(gpus, kept):
    machine = Machine(plan(pool("old", 3)), gpus)
    machine.try_out(plan(pool("new", 3)))
    assert machine.folders == ["new"] + ["old"] * kept
    machine.rollout.roll()
    machine.run_until(machine.rollout.finished)
    assert machine.rollout.summary == "Replaced the workers of: model."
    assert (machine.folders, machine.fewest) == (["new"] * 3, 2)


def test_a_models_only_worker_is_not_stopped_to_make_room():
    machine = Machine(plan(pool("old")), gpus=1)
    with pytest.raises(SetupError, match="no room for a new worker of model"):
        machine.try_out(plan(pool("new")))
    machine.rollout.abandon()
    machine.tick()
    assert (list(machine.serving), machine.waiting) == (["w0"], {})


def test_a_failed_trial_gives_back_the_room_that_it_took():
    machine = Machine(plan(pool("old", 2)), gpus=2)
    machine.try_out(plan(new := pool("new", 2)))
    machine.rollout.worker_failed(new, "The weights are cut short.")
    with pytest.raises(SetupError, match="model: The weights are cut short"):
        machine.rollout.trial_passed()
    machine.rollout.abandon()
    machine.run_until(lambda: machine.folders == ["old", "old"])


def test_a_new_model_gets_the_gpus_that_another_is_to_give_up():
    machine = Machine(plan(pool("old", 4)), gpus=4)
    assert machine.reload(plan(pool("old", 2), pool("new", 2, "other"))) == "Added: other. Resized: model."
    assert machine.folders == ["new", "new", "old", "old"]
    assert {"w0", "w1"} < machine.serving.keys()


def test_an_unchanged_plan_keeps_its_workers_and_overwritten_weights_do_not():
    machine = Machine(plan(pool("old", 2)), gpus=3)
    assert machine.reload(plan(pool("old", 2))) == "The workers need no change."
    assert list(machine.serving) == ["w0", "w1"]
    machine.reload(plan(replace(pool("old", 2), stamps=("rewritten",))))
    assert list(machine.serving) == ["w2", "w3"]


def test_an_old_version_keeps_one_worker_for_as_long_as_a_frontend_needs_it():
    machine = Machine(plan(pool("old", 2), pool("kept", name="other")), gpus=4)
    machine.reconciler.needed = {("model", "tokenizer of old")}
    assert machine.reload(plan(pool("kept", name="other"))) == "Removed: model."
    machine.run_until(lambda: machine.now_s > 100)
    assert machine.folders == ["kept", "old"]
    machine.reconciler.needed = set()
    machine.tick()
    assert machine.folders == ["kept"]
