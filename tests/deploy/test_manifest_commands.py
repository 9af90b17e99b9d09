"""Every command, variable and config file in the manifests is one that the real command line accepts."""

import functools
import json
import os
import re
import shlex
import subprocess
import sys
from unittest import mock

import pytest
import typer
import yaml

from tests.deploy.chart import EXAMPLES, Process, Release
from tests.deploy.compose import DEPLOY, SETTINGS, processes_of, services
from tests.deploy.ray_machine import FILES, Machine
from tokenyard.deploy.cli import app
from tokenyard.deploy.flags.keys import check_key_variables
from tokenyard.deploy.flags.options import FrontendOptions, SupervisorOptions
from tokenyard.deploy.planning.checks import check_fleet

PAGES = [DEPLOY.parent / "docs" / name for name in ("guides/kubernetes.md", "deployment.md")]
KUBERAY = DEPLOY.parent / "examples/kuberay.yaml"
TOKENYARD = typer.main.get_command(app)

PARSE_AS_RAY_START = """
import json, sys
from ray.scripts.scripts import start
for arguments in json.load(sys.stdin):
    start.make_context("start", arguments)  # parses, and runs nothing
"""


def parse(process):
    program, name, *arguments = process.argv
    assert program == "tokenyard"
    with mock.patch.dict(os.environ, process.env, clear=True):
        check_key_variables()
        _, command, _ = TOKENYARD.resolve_command(typer.Context(TOKENYARD), [name, *arguments])
        return command.make_context(name, arguments, parent=typer.Context(TOKENYARD))


def of_chart(values, folder):
    release = Release(values)
    return {name: release.process(name, "192.0.2.1", folder) for name in release.containers}


def of_compose(profile, folder):
    for process in processes_of(services(profile, folder)).values():
        match process.argv:
            case ["sh", "-c", script]:
                yield from (Process(shlex.split(command), process.env) for command in script.split(" && exec "))
            case _:
                yield process


def of_ray_up(file, folder):
    with Machine(file, folder, SETTINGS) as machine:
        return [call for kind in ("head", "worker") for call in machine.start(kind) if call.argv[0] == "tokenyard"]


@pytest.fixture(scope="module")
def processes(tmp_path_factory):
    new_folder = functools.partial(tmp_path_factory.mktemp, "manifest")
    return [
        *(each for values in EXAMPLES.values() for each in of_chart(values, new_folder()).values()),
        *(each for profile in ("cpu", "gpu") for each in of_compose(profile, new_folder())),
        *(each for file in FILES for each in of_ray_up(file, new_folder())),
    ]


def test_tokenyard_accepts_every_command(processes):
    assert {parse(each).info_name for each in processes} == {"frontend", "router", "supervisor", "node", "serve"}


def test_ray_accepts_every_nodes_flags(processes):
    nodes = [parse(each).args for each in processes if each.argv[1] == "node"]
    assert nodes
    subprocess.run([sys.executable, "-c", PARSE_AS_RAY_START], input=json.dumps(nodes), text=True, check=True)


def test_every_variable_in_the_manifests_and_their_pages_is_one_that_tokenyard_reads():
    flags = [flag for command in TOKENYARD.commands.values() for flag in command.params]
    known = {f"TOKENYARD_{name.lstrip('-').replace('-', '_').upper()}" for flag in flags for name in flag.opts}
    manifests = [
        path for pattern in ("*.yaml", "*.tpl", "*.txt", "*.sh", "Dockerfile") for path in DEPLOY.rglob(pattern)
    ]
    text = "".join(path.read_text() for path in [*manifests, KUBERAY, *PAGES])
    assert set(re.findall(r"TOKENYARD_[A-Z_]+", text)) - known == {"TOKENYARD_SECRET"}


def test_the_charts_values_become_the_options_that_they_name(tmp_path):
    found = of_chart(EXAMPLES["full"], tmp_path)
    frontend = FrontendOptions(**parse(found["frontend"]).params)
    assert (list(frontend.api_key), list(frontend.admin_key)) == (["first", "second"], ["admin"])
    assert list(frontend.allowed_origins) == ["https://app.example"]
    assert (tmp_path / frontend.chat_template).read_text() == EXAMPLES["full"]["frontend"]["files"]["chat.jinja"]

    large, embedder = models = SupervisorOptions(**parse(found["supervisor"]).params).each_model()
    check_fleet(models, gpus=0)
    assert [each.name for each in frontend.each_model()] == [large.name, embedder.name] == [large.source, "embedder"]
    assert (large.device, large.tensor_parallel, large.workers, large.max_workers) == ("cuda", 2, 1, 4)
    assert (large.kv_transfer, large.log_format, large.router) == ("plain", "json", frontend.router)


@pytest.mark.parametrize(
    ("values", "workers"),
    [({}, 1), ({"flags": {"workers": 2}}, 2), ({"supervisor": {"flags": {"min-workers": 3, "max-workers": 4}}}, 3)],
)
def test_the_number_of_workers_never_depends_on_which_nodes_have_joined(values, workers, tmp_path):
    assert parse(of_chart(values, tmp_path)["supervisor"]).params["workers"] == workers


def test_the_pages_examples_for_helm_and_kuberay_are_accepted(tmp_path):
    text = "".join(page.read_text() for page in PAGES)
    (values,) = map(yaml.safe_load, re.findall(r"```yaml(.*?)```", text, re.DOTALL))
    assert parse(of_chart(values, tmp_path)["supervisor"]).params["prefill_workers"] == 1
    _, sidecar = yaml.safe_load(KUBERAY.read_text())["spec"]["headGroupSpec"]["template"]["spec"]["containers"]
    assert parse(Process(["tokenyard", *sidecar["args"]], {})).params["ray_address"] == "auto"
