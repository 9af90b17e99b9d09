"""The flags for adapters, in each way that they can be written, and the plan that they come to."""

import shlex

import huggingface_hub
import pytest

from tests.adapters import write_adapter
from tests.deploy import hub_double
from tests.deploy.planning.test_download import use_hub_at
from tokenyard.deploy.adapters import reading
from tokenyard.deploy.adapters.catalog import AdapterPlan
from tokenyard.deploy.adapters.modules_flag import adapters_by_model
from tokenyard.deploy.adapters.reading import plan_adapters
from tokenyard.deploy.adapters.store import Store
from tokenyard.deploy.components import run_worker
from tokenyard.deploy.flags.options import ServeOptions, WorkerOptions
from tokenyard.deploy.planning.layout import lay_out
from tokenyard.deploy.planning.preparation import prepare_access, prepare_workers
from tokenyard.protocol.errors import SetupError
from tokenyard.protocol.peft import CONFIG_FILE, WEIGHTS_FILE

JSON = '{"name": "b", "path": "my folder", "base_model_name": "some/label"}'


def assigned(models):
    return [(adapter.name, adapter.path, base.name) for adapter, base in adapters_by_model(models)]


@pytest.mark.parametrize(
    ("line", "sources"),
    [
        ("x/y --enable-lora --lora-modules a=o/r@v=1 'b=my folder'", {}),
        (f"--lora-modules a=o/r@v=1 '{JSON}' x/y --enable-lora", {}),
        (f"x/y --enable_lora --lora_modules=a=o/r@v=1 --lora-modules '{JSON}'", {}),
        ("x/y", {"env": {"TOKENYARD_ENABLE_LORA": "1", "TOKENYARD_LORA_MODULES": f"a=o/r@v=1 {JSON}"}}),
        ("x/y", {"config": "enable-lora = true\nlora-modules = ['a = o/r@v=1', {name = 'b', path = 'my folder'}]"}),
        ("", {"config": f"[[models]]\nmodel = 'x/y'\nenable-lora = true\nlora-modules = ['a=o/r@v=1', '{JSON}']"}),
        (
            "x/y",
            {"file": "c.yaml", "config": "enable-lora: true\nlora-modules:\n- a=o/r@v=1\n- {name: b, path: my folder}"},
        ),
    ],
)
def test_adapters_are_given_as_pairs_or_as_json_from_any_source(parse_models, line, sources):
    assert assigned(parse_models(*shlex.split(line), **sources)) == [("a", "o/r@v=1", "x/y"), ("b", "my folder", "x/y")]


def test_among_several_models_an_adapter_goes_to_the_one_that_it_names_or_that_takes_adapters(parse_models):
    named = '{"name": "a", "path": "p", "base_model_name": "x/two"}'
    assert assigned(parse_models("x/one", "x/two", "--enable-lora", "--lora-modules", named)) == [("a", "p", "x/two")]
    config = "lora-modules = 'a=p'\n[[models]]\nmodel = 'x/one'\n[[models]]\nmodel = 'x/two'\nenable-lora = true"
    assert assigned(parse_models(config=config)) == [("a", "p", "x/two")]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("--lora-modules a=p", "Add --enable-lora"),
        ("--enable-lora --lora-modules p", "Give NAME=PATH"),
        ("--enable-lora --lora-modules =p", "cannot name an adapter"),
        ("--enable-lora --lora-modules a=p a=q", "name of a model or another adapter"),
        ("--enable-lora --model-alias a --lora-modules a=p", "name of a model or another adapter"),
        ("""--enable-lora --lora-modules '{"name": "a"}'""", "missing required field `path`"),
        ("""--enable-lora --lora-modules '{"name": "a", "path": "p", "scale": 2}'""", "unknown field `scale`"),
        ("""--enable-lora --lora-modules '{"name": "a"' """, "not JSON"),
        ("x/z --enable-lora --lora-modules a=p", "could be for any of: x/y, x/z"),
        ("--enable-lora --lora-modules a=./missing", "'a' cannot be loaded. There is no folder './missing'"),
        (f"--enable-lora --lora-modules a=dora/{CONFIG_FILE}", "is a file"),
        ("--enable-lora --lora-modules a=dora", "'a' cannot be loaded. .* sets use_dora"),
    ],
)
def test_a_mistake_is_named(parse_models, tmp_path, line, cause):
    write_adapter(tmp_path / "dora", use_dora=True)
    with pytest.raises(SetupError, match=cause):
        plan_adapters(parse_models("x/y", *shlex.split(line)), AdapterPlan())


def test_what_cannot_run_adapters_is_refused_by_name():
    with pytest.raises(SetupError, match="embedder does not generate, so it runs no adapters"):
        lay_out([(ServeOptions(model="embedder", enable_lora=True), "embed")], gpus=0)
    with pytest.raises(SetupError, match="--lora-modules needs a supervisor"):
        run_worker(WorkerOptions(enable_lora=True, lora_modules=["a=p"]))


def test_the_limits_reach_the_workers_and_a_change_of_adapters_replaces_none(parse_models, smollm2, tmp_path):
    write_adapter(tmp_path / "p")
    flags = str(smollm2), *shlex.split("--engine simulated --enable-lora --max-loras 2 --max-lora-rank 8")
    [pool] = prepare_workers(parse_models(*flags, "--max-cpu-loras", "5"), gpus=0).pools
    assert (pool.engine.max_loras, pool.engine.max_lora_rank, pool.engine.max_cpu_loras) == (2, 8, 5)
    assert prepare_workers(parse_models(*flags, "--max-cpu-loras", "5", "--lora-modules", "a=p"), 0).pools == [pool]


def test_vllms_variable_turns_the_routes_on(parse):
    assert not prepare_access(parse()).adapter_routes
    assert prepare_access(parse(env={"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "True"})).adapter_routes


def test_a_reload_reads_only_the_adapters_that_changed_or_lost_their_copies(tmp_path, monkeypatch):
    for seed, name in enumerate("abc"):
        write_adapter(tmp_path / name, seed)
    models = [ServeOptions(enable_lora=True, lora_modules=["a=a", "b=b", "c=c"])]
    first = plan_adapters(models, AdapterPlan())
    write_adapter(tmp_path / "b", seed=9)
    (Store(first.store).folder / first.configured[2].id).unlink()
    read, read_adapter = [], reading.read_adapter
    monkeypatch.setattr(reading, "read_adapter", lambda folder: read.append(folder.name) or read_adapter(folder))
    second = plan_adapters(models, first)
    assert read == ["b", "c"]
    assert [old == new for old, new in zip(first.configured, second.configured, strict=True)] == [True, False, True]
    assert Store(first.store).held() == {each.id for each in (*first.configured, *second.configured)}


def test_only_an_adapters_two_files_are_downloaded_from_the_hub(tmp_path, monkeypatch):
    monkeypatch.setattr(hub_double, "FILES", [*hub_double.FILES, CONFIG_FILE, WEIGHTS_FILE])
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_TELEMETRY", True)
    with hub_double.running_hub() as hub:
        use_hub_at(hub.url, monkeypatch)
        for revision, cause in (hub_double.COMMIT, "sets peft_type"), ("v9", "no revision 'v9'.*what follows the @"):
            options = ServeOptions(enable_lora=True, lora_modules=[f"a=owner/model@{revision}"], download_dir="hub")
            with pytest.raises(SetupError, match=cause):
                plan_adapters([options], AdapterPlan())
    assert {path.name for path in (tmp_path / "hub").glob("*/snapshots/*/*")} == {CONFIG_FILE, WEIGHTS_FILE}
