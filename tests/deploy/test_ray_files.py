"""The files for `ray up`. Nothing here starts Ray, or reaches a cloud or another machine."""

import json
import os
import subprocess
import sys

import psutil
import pytest

from tests.deploy.compose import SETTINGS
from tests.deploy.ray_machine import CHECKOUT, FILES, Machine

EACH_FILE = pytest.mark.parametrize("file", FILES, ids=lambda file: file.stem)

# What `ray up` does before it turns to the provider. Ray stays out of this process, where its defaults would stick.
VALIDATE = """
import json, sys, yaml
import ray.autoscaler.v2.monitor  # what the head runs, which needs no package that Tokenyard lacks
from ray.autoscaler._private.util import prepare_config, validate_config
configs = {file: prepare_config(yaml.safe_load(open(file))) for file in sys.argv[1:]}
for config in configs.values():
    validate_config(config)
print(json.dumps(configs))
"""


@pytest.fixture(scope="module")
def validated():
    """Each file as Ray has completed it with its defaults."""
    printed = subprocess.check_output([sys.executable, "-c", VALIDATE, *FILES], text=True)
    return {file.stem: json.loads(printed.splitlines()[-1])[str(file)] for file in FILES}


def test_ray_accepts_the_files_and_adds_no_command_of_its_own(validated):
    assert set(validated) == {"aws", "machines"}
    for file in FILES:
        config, words = validated[file.stem], " ".join(file.read_text().split())
        commands = [command for key in config if key.endswith("_commands") for command in config[key]]
        assert commands
        assert [command for command in commands if command not in words] == []


def test_all_that_is_copied_is_in_the_checkout_but_the_settings_and_the_wheel(validated):
    ignored = (CHECKOUT / ".gitignore").read_text().split()
    assert {".env", "dist/"} <= set(ignored)
    for config in validated.values():
        copied = set(config["file_mounts"].values()) - {"deploy/.env", "dist"}
        assert all((CHECKOUT / path).is_file() for path in copied)


def test_ray_is_not_left_to_make_a_security_group_which_would_be_open_to_the_world(validated):
    assert all(each["node_config"]["SecurityGroupIds"] for each in validated["aws"]["available_node_types"].values())


@EACH_FILE
@pytest.mark.parametrize(("kind", "expected"), [("head", ["node", "serve"]), ("worker", ["node"])])
def test_a_machine_starts_with_the_settings_and_rays_token(file, kind, expected, tmp_path):
    with Machine(file, tmp_path, SETTINGS) as machine:
        stop, *started = machine.start(kind)
    assert stop.argv == ["ray", "stop"]
    assert [each.argv[1] for each in started] == expected
    for each in started:
        assert (SETTINGS | {"RAY_AUTH_TOKEN_PATH": f"{tmp_path}/.ray/auth_token"}).items() <= each.env.items()
        assert "OMP_NUM_THREADS" not in each.env


def test_a_second_ray_up_replaces_the_server(tmp_path):
    with Machine(FILES[0], tmp_path, SETTINGS) as machine:
        machine.start("head")
        first = psutil.Process(int((machine.folder / "serve.pid").read_text()))
        machine.start("head")
        assert not first.is_running()
        assert psutil.pid_exists(int((machine.folder / "serve.pid").read_text()))


def test_the_head_does_not_serve_without_an_api_key(tmp_path):
    with Machine(FILES[0], tmp_path, {}) as machine, pytest.raises(subprocess.CalledProcessError) as refused:
        machine.start("head")
    assert "TOKENYARD_API_KEY: is not in deploy/.env" in refused.value.stderr


@pytest.mark.parametrize("built", [("0.1.0", "0.2.0"), ("0.2.0", "0.1.0")], ids=["upgrade", "downgrade"])
def test_of_two_releases_wheels_only_the_one_built_last_is_installed(built, tmp_path):
    wheels = [f"dist/tokenyard-{release}-py3-none-any.whl" for release in built]
    with Machine(FILES[0], tmp_path, {}) as machine:
        (machine.folder / "dist").mkdir()
        for time_s, wheel in enumerate(wheels):
            (machine.folder / wheel).touch()
            os.utime(machine.folder / wheel, (time_s, time_s))
        assert [word for word in machine.install()[-1].argv if word.endswith(".whl")] == wheels[-1:]
