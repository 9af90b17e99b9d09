import dataclasses
import importlib.metadata
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from tokenyard.deploy.cli import app
from tokenyard.deploy.flags.config import FLEET_WIDE
from tokenyard.deploy.flags.options import (
    FrontendOptions,
    RouterOptions,
    ServeOptions,
    SupervisorOptions,
    WorkerOptions,
)
from tokenyard.deploy.planning.preparation import prepare_access
from tokenyard.protocol.errors import SetupError


def test_a_flag_beats_a_variable_which_beats_the_file(parse):
    options = parse(
        *("--port", "1"),
        env={"TOKENYARD_PORT": "2", "TOKENYARD_WORKERS": "2"},
        config="model = 'a/b'\nport = 3\nworkers = 3\nfrontends = 3",
    )
    assert options == ServeOptions(model="a/b", port=1, workers=2, frontends=3)


def test_the_file_can_be_named_by_a_variable(parse, tmp_path):
    (tmp_path / "other.toml").write_text("model = 'a/b'\nmax_model_len = 64")
    env = {"TOKENYARD_CONFIG": str(tmp_path / "other.toml"), "TOKENYARD_MODEL": "c/d"}
    assert parse(env=env) == ServeOptions(model="c/d", max_model_len=64)


def test_vllms_names_work_everywhere(parse):
    expected = ServeOptions(tensor_parallel=2, gpu_memory_fraction=0.5)
    assert parse("--tensor-parallel-size", "2", "--gpu-memory-utilization", "0.5") == expected
    assert parse(env={"TOKENYARD_TENSOR_PARALLEL_SIZE": "2", "TOKENYARD_GPU_MEMORY_UTILIZATION": "0.5"}) == expected
    assert parse(config="tensor-parallel-size = 2\ngpu_memory_utilization = 0.5") == expected


@pytest.mark.parametrize(
    ("flag", "text", "field", "value"),
    [
        ("dtype", "half", "dtype", "float16"),
        ("dtype", "float", "dtype", "float32"),
        ("dtype", "auto", "dtype", "auto"),
        ("max-model-len", "8k", "max_model_len", 8000),
        ("max-model-len", "8K", "max_model_len", 8192),
        ("max-model-len", "auto", "max_model_len", None),
        ("max-model-len", "-1", "max_model_len", None),
        ("allowed-origins", '["http://a", "http://b"]', "allowed_origins", ["http://a", "http://b"]),
        ("hf-overrides", '{"a": [1, null]}', "hf_overrides", {"a": [1, None]}),
        ("max-num-batched-tokens", "32.3k", "max_num_batched_tokens", 32_300),
        ("kv-cache-memory-bytes", "1.5G", "kv_cache_memory_bytes", 3 << 29),
        ("tool-call-parser", "hermes", "tool_parser", "hermes"),
        ("kv-cache-dtype", "fp8_e4m3", "kv_cache_dtype", "fp8"),
    ],
)
def test_vllms_values_work_everywhere(parse, flag, text, field, value):
    found = [
        parse(f"--{flag}", text),
        parse(env={f"TOKENYARD_{flag.upper().replace('-', '_')}": text}),
        parse(config=f"{flag} = '{text}'"),
    ]
    if field not in FLEET_WIDE:
        found.append(parse(config=f"[[models]]\nmodel = 'a'\n{flag} = '{text}'"))
    assert [getattr(options, field) for options in found] == [value] * len(found)


@pytest.mark.parametrize("text", ["0", "-2", "8kb", "0.1K", "8,192", ""])
def test_a_bad_length_is_refused_with_its_flag(text):
    result = CliRunner().invoke(app, ["serve", f"--max-model-len={text}"])
    assert result.exit_code == 2
    assert f"Invalid value for '--max-model-len': {text!r} is not a whole number above 0" in result.output


def test_a_switch_works_everywhere_and_can_be_turned_off_again(parse):
    assert parse("--reproducible").reproducible
    assert parse(env={"TOKENYARD_REPRODUCIBLE": "true"}).reproducible
    assert parse(config="reproducible = true").reproducible
    assert not parse(config="reproducible = false").reproducible
    assert not parse("--no-reproducible", config="reproducible = true").reproducible


def test_the_version_is_the_packages():
    result = CliRunner().invoke(app, ["--version"])
    assert (result.exit_code, result.output) == (0, f"tokenyard {importlib.metadata.version('tokenyard')}\n")


TABLES = """
workers = 2
[[models]]
model = "a/b"
name = "chat"
tool-parser = "hermes"
[[models]]
model = "c/d"
workers = 1
device = "cpu"
"""


def test_each_model_has_the_shared_flags_and_those_of_its_own_table(parse_models):
    assert parse_models("a", "b", "--workers", "2") == [ServeOptions(model=name, workers=2) for name in "ab"]
    assert parse_models("--workers", "3", config=TABLES) == [
        ServeOptions(model="a/b", served_model_name="chat", tool_parser="hermes", workers=3),
        ServeOptions(model="c/d", workers=1, device="cpu"),
    ]


def test_models_on_the_command_line_replace_the_files_and_keep_their_tables(parse_models):
    assert parse_models("e/f", "c/d", config=TABLES) == [
        ServeOptions(model="e/f", workers=2),
        ServeOptions(model="c/d", workers=1, device="cpu"),
    ]


def test_a_flag_that_repeats_is_a_list_in_a_file_and_has_spaces_in_a_variable(parse):
    assert parse("--api-key", "a", "--api-key", "b").api_key == ["a", "b"]
    assert parse(env={"TOKENYARD_API_KEY": "a b"}).api_key == ["a", "b"]
    assert parse(config="api-key = ['a', 'b']").api_key == ["a", "b"]
    assert parse(config="api-key = 'one'").api_key == ["one"]


def test_components_share_a_file_and_each_takes_its_own_keys(parse_models):
    config = "port = 1\nrouter = 'r:2'" + TABLES
    assert parse_models(command="frontend", config=config) == [
        FrontendOptions(model="a/b", served_model_name="chat", tool_parser="hermes", port=1, router="r:2"),
        FrontendOptions(model="c/d", port=1, router="r:2"),
    ]
    assert parse_models(command="supervisor", config=config) == [
        SupervisorOptions(model="a/b", served_model_name="chat", workers=2, router="r:2"),
        SupervisorOptions(model="c/d", workers=1, device="cpu", router="r:2"),
    ]


def test_a_file_saved_on_windows_is_read(parse):
    assert parse(config="\ufeffport = 1\r\ndtype = 'float32'\r\n") == ServeOptions(port=1, dtype="float32")


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("wrokers = 2", "unknown key 'wrokers'. Did you mean 'workers'"),
        ("[serve]\nport = 1", r"unknown key 'serve'.*outside any \[table\]"),
        ("config = 'other.toml'", "unknown key 'config'"),
        ("workers = 0", "gives workers the value '0': .*1"),
        ("workers = 1.5", "gives workers the value '1.5': .*integer"),
        ("workers = true", "gives workers the value True"),
        ("model = ['a', 'b']", "one string or number"),
        ("api-key = ['hush', true]", "gives api-key something other than a string or a list of strings.$"),
        ("device = 'tpu'", "gives device the value 'tpu': .*cuda"),
        ("dtype = 'int4'", "gives dtype the value 'int4': .*bfloat16.*half"),
        ("max-waiting = 1\nmax_waiting = 2", "twice"),
        ("models = ['a', 'b']", r"under the line \[\[models\]\]"),
        ("[models.chat]\nmodel = 'a'", r"under the line \[\[models\]\]"),
        ("model = 'a'\n[[models]]\nmodel = 'b'", "both a model at the top"),
        ("[[models]]\nmodel = 'a'\n[[models]]\nname = 'b'", "in model 2 does not say which model"),
        ("[[models]]\nmodel = 'a'\nport = 1", "in model 1 sets port, which is for all the models"),
        ("[[models]]\nmodel = 'a'\nworkers = 0", "in model 1 gives workers the value '0'"),
        ("port: 1", "not valid TOML.*line 1"),
    ],
)
def test_a_bad_file_is_refused_by_name(parse, config, message):
    with pytest.raises(SetupError, match=f"serve.toml .*{message}"):
        parse(config=config)


def test_help_imports_no_heavy_library():
    code = "import sys, tokenyard.deploy.cli; print(*sys.modules)"
    imported = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert not imported & {"aiohttp", "fastapi", "huggingface_hub", "numpy", "ray", "torch", "zmq"}


@pytest.mark.parametrize("options", [ServeOptions, FrontendOptions, RouterOptions, SupervisorOptions, WorkerOptions])
def test_every_flag_is_documented(options):
    page = (Path(__file__).parents[3] / "docs/configuration.md").read_text()
    names = [field.name for field in dataclasses.fields(options) if field.name not in ("model", "more_models")]
    assert [name for name in names if f"`--{name.replace('_', '-')}" not in page] == []


@pytest.fixture
def access(parse, monkeypatch):
    """Who may call a server that is started with these flags, variables and file."""

    def access(*flags, config=None, **variables):
        monkeypatch.delenv("VLLM_API_KEY", raising=False)
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        return prepare_access(parse(*flags, config=config))

    return access


@pytest.mark.parametrize("text", ["", " ", "\n"])
@pytest.mark.parametrize("name", ["TOKENYARD_API_KEY", "TOKENYARD_ADMIN_KEY", "VLLM_API_KEY"])
@pytest.mark.parametrize("config", [None, "api-key = 'real'"])
def test_an_empty_key_variable_stops_the_start(access, name, text, config):
    with pytest.raises(SetupError, match=f"{name} is set but empty"):
        access(config=config, **{name: text})


@pytest.mark.parametrize("key", ["api-key", "admin_key"])
@pytest.mark.parametrize("value", ["[]", "''", "' '", "['']"])
def test_an_empty_key_in_the_file_stops_the_start(access, key, value):
    with pytest.raises(SetupError, match=r"an empty list|one or more printable"):
        access(config=f"{key} = {value}")


def test_vllms_variable_is_one_key_which_our_own_settings_override(access, caplog):
    assert access(VLLM_API_KEY="hush\n").api_keys == ["hush"]
    assert access("--admin-key", "root", VLLM_API_KEY="hush").api_keys == ["hush"]
    assert access("--api-key", "hush", VLLM_API_KEY="hush").api_keys == ["hush"]
    assert caplog.text == ""
    assert access(config="api-key = 'own'", VLLM_API_KEY="hush").api_keys == ["own"]
    assert "VLLM_API_KEY is not accepted" in caplog.text and "hush" not in caplog.text
    with pytest.raises(SetupError, match="VLLM_API_KEY must be one key"):
        access(VLLM_API_KEY="one two")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("serve --api-key hush1 hush2", "Repeat --api-key .* Put models .* first"),
        ("serve a/b --api-key=hush1 hush2 --port 1", "Repeat --api-key"),
        ("serve --api-key hush1 --hush2", "Repeat --api-key"),
        ("serve a/b --api_key hush1 hush2", "Repeat --api-key"),
        ("serve a/b --served-model-name a b --api-key hush1 hush2", "Repeat --api-key"),
        ("frontend --api-key hush --admin-key hush1 hush2", "Repeat --admin-key"),
        ("status --api-key hush1 hush2", "Repeat --api-key"),
        ("chat --api-key hush1 hush2", "Repeat --api-key"),
        ("drain --admin-key hush1 hush2", "Repeat --admin-key"),
        ("bench --api-key hush1 hush2", "Repeat --api-key"),
        # What is left when the shell expands an unset variable to nothing:
        ("serve --api-key --port=1", "--api-key has no key"),
        ("serve --api-key", "--api-key has no key"),
        ("serve --api-key --trust_remote_code", "--api-key has no key"),
        ("serve --seed --api_key hush", "--seed has no value"),
        ("serve --hf-overrides.a --api-key hush", "--hf-overrides has no value"),
        ("serve --port --api-key=hush", "--port has no value"),
        ("serve --served-model-name --api-key hush", "--served-model-name has no value"),
        ("serve -- a/b --api-key hush", "comes after --"),
    ],
)
def test_a_key_is_never_taken_for_anything_else_or_quoted(parse, line, message):
    command, *words = line.split()
    with pytest.raises(SetupError, match=message) as refusal:
        parse(*words, command=command)
    assert "hush" not in str(refusal.value)


@pytest.mark.parametrize(
    "line", ["a/b --api-key k", "--api-key k --port 1 a/b", "--api-key=k -- a/b", "--api_key k --enforce-eager a/b"]
)
def test_a_model_may_be_anywhere_but_straight_after_a_key(parse, line):
    options = parse(*line.split())
    assert (options.model, options.api_key) == ("a/b", ["k"])


@pytest.mark.parametrize("line", ["bench --api-key k http://127.0.0.1:1", "drain --admin-key k worker-0123abcd"])
def test_a_url_or_a_workers_id_may_follow_a_key(line):
    assert CliRunner().invoke(app, [*line.split(), "--help"]).exit_code == 0


@pytest.mark.parametrize("line", ["serve --config {} --help", "worker --api-key hush", "serve --api-keys=hush"])
def test_help_and_usage_errors_show_no_key(line, tmp_path):
    (tmp_path / "keys.toml").write_text("api-key = 'hush'\nadmin-key = 'hush'")
    output = CliRunner().invoke(app, line.format(tmp_path / "keys.toml").split()).output
    assert "Usage:" in output and "hush" not in output


def test_ctrl_c_while_the_program_is_imported_prints_nothing():
    code = """
import signal, sys
sys.addaudithook(lambda event, args: event == "import" and args[0] == "typer" and signal.raise_signal(signal.SIGINT))
from tokenyard.deploy.entry import main
main()
"""
    ended = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (ended.returncode, ended.stderr) == (-signal.SIGINT, "")


def test_a_usage_error_does_not_quote_a_urls_password():
    result = CliRunner().invoke(app, ["status", "http://alice:hunter2@127.0.0.1:9"])
    assert (result.exit_code, "http://127.0.0.1:9" in result.output, "hunter2" in result.output) == (2, True, False)
