"""The supervisor's list of adapters on one machine, with real folders and a real store, and no Ray running."""

import asyncio

import pytest

from tests.adapters import write_adapter
from tokenyard.deploy.adapters.catalog import AdapterPlan, UnknownAdapter
from tokenyard.deploy.adapters.reading import plan_adapters, store_adapter
from tokenyard.deploy.adapters.store import Store
from tokenyard.deploy.flags.options import ServeOptions
from tokenyard.deploy.planning.plan import Delays, Plan
from tokenyard.deploy.supervisor.adapter_manager import UNUSED_S, AdapterManager
from tokenyard.protocol.adapter import LoraSupport
from tokenyard.protocol.errors import SetupError
from tokenyard.protocol.reloading import LoadAdapter, UnloadAdapter

SUPPORT = LoraSupport.of(2, 4, {"layers.0.self_attn.q_proj": (8, 8)})


def plan(*modules, enable_lora=True, others=()):
    models = [ServeOptions(model="base", enable_lora=enable_lora, lora_modules=list(modules)), *others]
    return Plan([], 0, Delays(1, 1), None, "default", plan_adapters(models, AdapterPlan()))


class Supervisor:
    """Runs a manager, for workers that have loaded unless `supports` is empty."""

    def __init__(self, running, runner, supports=None):
        self.supports = {"base": {SUPPORT}} if supports is None else supports
        self.reports, self._run = [], runner.run
        self.manager = AdapterManager(running, self, self._read, self.reports.append)
        self.maintain()

    def nodes(self, only_with_adapters):
        return []

    def lora_supports(self, _):
        return self.supports

    @property
    def ids(self):
        return {each.name: each.id for each in self.manager.listing.adapters}

    def maintain(self, in_use=(), now_s=0):
        self.manager.note_use(in_use, now_s)
        self._run(self.manager.maintain())

    def load(self, name, root, **options):
        return self._run(self.manager.change(LoadAdapter(name, root, **options)))

    def unload(self, name):
        return self._run(self.manager.change(UnloadAdapter(name)))

    def reload(self, proposed):
        return self._run(self.manager.follow(proposed))

    async def _read(self, *arguments):
        return store_adapter(*arguments)


@pytest.fixture
def start(tmp_path):
    for seed, name in enumerate(["one", "two", "three"]):
        write_adapter(tmp_path / name, seed)
    write_adapter(tmp_path / "large", r=8)
    write_adapter(tmp_path / "foreign", shapes={"model.layers.0.self_attn.q_proj": (16, 16)})
    with asyncio.Runner() as runner:
        yield lambda running, **options: Supervisor(running, runner, **options)


def test_a_reload_restores_the_configs_adapters_and_keeps_those_that_requests_added(start):
    supervisor = start(plan("a=one", "b=two", "gone=two"))
    configured = supervisor.ids
    assert supervisor.load("c", "three") == "Loaded the adapter c."
    assert supervisor.load("a", "three", may_replace=True) == "Replaced the adapter a."
    assert supervisor.unload("b") == "Unloaded the adapter b."
    changes = supervisor.reload(plan("a=one", "b=two"))
    assert changes == "Loaded the adapter b. Replaced the adapter a. Unloaded the adapter gone."
    assert supervisor.ids == {"a": configured["a"], "b": configured["b"], "c": supervisor.ids["c"]}
    assert supervisor.reload(plan(enable_lora=False)) == "Unloaded the adapters a, b, c."


def test_a_successor_has_the_list_as_requests_left_it_unless_the_config_has_changed(start):
    first = start(plan("a=one", "b=two"))
    first.load("c", "three")
    first.unload("b")
    successor = start(plan("a=one", "b=two"), supports={})
    assert (successor.ids, successor.manager.listing.unchecked) == (first.ids, set())
    assert start(plan("b=two")).ids.keys() == {"b", "c"}


def test_a_successor_names_new_contents_only_once_it_has_tried_to_give_them_to_the_nodes(start, monkeypatch):
    old, listed_at_push = start(plan("a=one")).ids, []

    async def push(manager):
        listed_at_push.append({each.name: each.id for each in manager.listing.adapters})

    monkeypatch.setattr(AdapterManager, "_push_to_all", push)
    assert start(plan("a=two")).ids != old and listed_at_push == [old]


@pytest.mark.parametrize(
    ("name", "root", "options", "cause"),
    [
        ("a", "two", {}, "named 'a' already.*load_inplace"),
        ("base", "two", {}, "name of a model"),
        ("b\n", "two", {}, "cannot name an adapter"),
        ("b", "two", {"model": "other"}, "Set `base_model_name` to a model that takes adapters: base."),
        ("a", "./missing", {"may_replace": True}, "There is no folder"),
        ("b", "nul\0", {}, "neither a folder nor a Hub name"),
        ("a", "large", {"may_replace": True}, "'a' does not suit base.*--max-lora-rank"),
        ("b", "foreign", {}, "trained for another model"),
    ],
)
def test_a_refused_request_changes_nothing(start, name, root, options, cause):
    supervisor = start(plan("a=one", others=[ServeOptions(model="other")]))
    before = supervisor.manager.listing
    with pytest.raises(SetupError, match=cause):
        supervisor.load(name, root, **options)
    with pytest.raises(UnknownAdapter):
        supervisor.unload("b")
    assert supervisor.manager.listing == before


def test_a_reload_fails_if_its_workers_could_not_run_an_adapter_that_a_request_loaded(start):
    supervisor = start(plan())
    supervisor.load("a", "one")
    supervisor.supports = {"base": {LoraSupport(2, max_rank=2)}}
    with pytest.raises(SetupError, match="'a' does not suit base"):
        supervisor.reload(plan())
    assert list(supervisor.ids) == ["a"]


def test_the_configs_adapters_are_checked_against_the_first_worker(start):
    supervisor = start(plan("a=one", "b=foreign"), supports={})
    assert supervisor.manager.listing.unchecked == {"a", "b"}
    with pytest.raises(SetupError, match="base has no worker yet"):
        supervisor.load("c", "two")
    supervisor.supports = {"base": {SUPPORT}}
    supervisor.maintain()
    assert (list(supervisor.ids), supervisor.manager.listing.unchecked) == (["a"], set())
    [report] = supervisor.reports
    assert "'b' does not suit base" in report


def test_old_bytes_stay_for_as_long_as_a_request_may_have_them(start):
    supervisor, store = start(plan("a=one")), Store("default")
    [old] = store.held()
    supervisor.load("a", "two", may_replace=True)
    for minute, in_use in enumerate([(), None, [old]]):  # None is while a frontend has an older list
        supervisor.maintain(in_use, now_s=minute * UNUSED_S)
    supervisor.maintain(now_s=3 * UNUSED_S - 1)
    assert store.held() == {old, supervisor.ids["a"]}
    supervisor.maintain(now_s=3 * UNUSED_S)
    assert store.held() == {supervisor.ids["a"]}


def test_an_adapter_whose_copy_is_gone_is_unloaded_until_a_reload(start, caplog):
    supervisor = start(plan("a=one"))
    Store("default").remove()
    supervisor.maintain()
    assert supervisor.ids == {} and "No copy of the adapter a is left" in caplog.text
    assert supervisor.reload(plan("a=one")) == "Loaded the adapter a."
