"""The compose file and the Dockerfile, as far as they can be checked with no container engine."""

import json
import re
import subprocess
import tomllib
from pathlib import Path

import pytest
import yaml

from tests.deploy.compose import DEPLOY, SETTINGS, compose_config, services
from tokenyard.worker.driver import MOUNTED_LIBRARIES

PROFILES = pytest.mark.parametrize("profile", ["cpu", "gpu"])
DOCKERFILE = (DEPLOY / "Dockerfile").read_text()


@PROFILES
def test_a_profile_has_its_own_workers_and_the_rest(profile, tmp_path):
    found = services(profile, tmp_path)
    assert set(found) == {f"{profile}-workers", "frontend", "router", "head", "prometheus", "grafana"}
    workers = found[f"{profile}-workers"]
    device = workers["environment"]["TOKENYARD_DEVICE"]
    assert device == {"cpu": "cpu", "gpu": "cuda"}[profile]
    assert workers["build"].get("args", {}).get("DEVICE", "cuda") == device
    assert f" AS {device}\n" in DOCKERFILE
    assert ("nvidia" in str(workers.get("deploy"))) == (profile == "gpu")


def test_the_gpu_image_can_have_another_build_of_torch_and_finds_a_mounted_driver(tmp_path):
    build = services("gpu", tmp_path, TORCH_CUDA_INDEX_URL="https://index.example/cu126")["gpu-workers"]["build"]
    assert build["args"]["TORCH_INDEX_URL"] == "https://index.example/cu126"
    [stage] = [each for each in DOCKERFILE.split("\nFROM ") if each.startswith("cpu AS cuda")]
    assert f"ENV LD_LIBRARY_PATH={MOUNTED_LIBRARIES} " in stage


@pytest.mark.parametrize("missing", SETTINGS)
def test_nothing_starts_without_a_secret_and_an_api_key(missing, tmp_path):
    refused = compose_config("cpu", {name: SETTINGS[name] for name in SETTINGS if name != missing}, tmp_path)
    assert refused.returncode != 0
    assert f"{missing} is missing a value: put one in deploy/.env" in refused.stderr


def test_ports_are_published_on_loopback_unless_the_api_is_opened(tmp_path):
    def published(**settings):
        found = services("gpu", tmp_path, **settings)
        return {name: port["host_ip"] for name in found for port in found[name].get("ports", [])}

    private = dict.fromkeys(["frontend", "prometheus", "grafana"], "127.0.0.1")
    assert published() == private
    assert published(PUBLISH_API_ON="0.0.0.0:80") == private | {"frontend": "0.0.0.0"}


def test_settings_in_the_env_file_reach_the_commands(tmp_path):
    found = services("cpu", tmp_path, TOKENYARD_WORKERS="2", HF_TOKEN="token", MORE_API_KEYS="second third")
    assert {"TOKENYARD_WORKERS": "2", "HF_TOKEN": "token"}.items() <= found["cpu-workers"]["environment"].items()
    assert found["frontend"]["environment"]["TOKENYARD_API_KEY"].split() == ["first-key", "second", "third"]


def test_every_file_that_is_mounted_exists_and_is_where_it_is_looked_for(tmp_path):
    found = services("cpu", tmp_path)
    mounted = {
        volume["target"]: DEPLOY / Path(volume["source"]).relative_to(tmp_path)
        for name in ("prometheus", "grafana")
        for volume in found[name]["volumes"]
        if volume["type"] == "bind"
    }
    assert all(source.is_file() for source in mounted.values())
    prometheus = yaml.safe_load(mounted["/etc/prometheus/prometheus.yml"].read_text())
    assert all(f"/etc/prometheus/{name}" in mounted for name in prometheus["rule_files"])
    (provider,) = yaml.safe_load(mounted["/etc/grafana/provisioning/dashboards/tokenyard.yaml"].read_text())[
        "providers"
    ]
    assert f"{provider['options']['path']}/tokenyard.json" in mounted


def test_the_cache_is_the_home_of_a_user_who_is_not_root(tmp_path):
    (cache,) = services("cpu", tmp_path)["cpu-workers"]["volumes"]
    assert f"HOME={cache['target']} " in DOCKERFILE
    pod = yaml.safe_load((DEPLOY / "helm/tokenyard/values.yaml").read_text())["podSecurityContext"]
    assert re.findall(r"^USER (\d+):(\d+)$", DOCKERFILE, re.MULTILINE) == [(str(pod["runAsUser"]), str(pod["fsGroup"]))]
    assert pod["runAsUser"] != 0


def test_the_image_is_built_from_the_whole_package_and_no_settings():
    project = tomllib.loads((DEPLOY.parent / "pyproject.toml").read_text())
    needed = {"pyproject.toml", "constraints.txt", project["project"]["readme"]}
    needed |= set(project["tool"]["setuptools"]["package-dir"].values())
    patterns = (DEPLOY.parent / ".dockerignore").read_text().splitlines()
    assert {pattern[1:] for pattern in patterns if pattern.startswith("!")} == needed
    assert patterns.index("**/.env") > patterns.index("!deploy") > patterns.index("*")


@pytest.mark.parametrize(("device", "extras"), [("cpu", ""), ("cuda", "[fla]")])
def test_only_the_cuda_image_installs_fla_core(device, extras):
    last_stage = DOCKERFILE.rpartition("\nFROM ")[2].replace("\\\n", "")
    [command] = re.findall(r"^ARG DEVICE\nRUN --mount=\S+ (.*)$", last_stage, re.MULTILINE)
    arguments = subprocess.check_output(["sh", "-c", f'DEVICE={device}; pip() {{ echo "$@"; }}; {command}'], text=True)
    assert arguments.split()[-1] == f"/wheel/*.whl{extras}"
    assert "fla" in tomllib.loads((DEPLOY.parent / "pyproject.toml").read_text())["project"]["optional-dependencies"]


@pytest.mark.parametrize("settings", [{}, {"TOKENYARD_SSL_CERTFILE": "/etc/tokenyard/cert.pem"}], ids=["http", "https"])
def test_the_health_check_speaks_tls_where_the_frontend_does(settings, tmp_path):
    program = services("cpu", tmp_path, **settings)["frontend"]["healthcheck"]["test"][-1]
    compile(program, "healthcheck", "exec")
    assert ("'https://" in program) == bool(settings)


def test_a_config_folder_reaches_the_frontend_and_the_supervisor_in_place_of_the_model(tmp_path):
    config = compose_config("cpu", SETTINGS, tmp_path, ("compose.yaml", "compose.config.yaml"))
    for name in ("frontend", "cpu-workers"):
        service = json.loads(config.stdout)["services"][name]
        file = Path(service["environment"]["TOKENYARD_CONFIG"])
        assert {each["target"] for each in service["volumes"]} == {"/home/tokenyard", str(file.parent)}
        assert (service["environment"]["TOKENYARD_MODEL"], service["environment"]["TOKENYARD_SECRET"]) == ("", "s" * 32)
