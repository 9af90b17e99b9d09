"""The commands, flags and Helm values of the previous release are still accepted."""

import json
import re
import subprocess
from pathlib import Path

import pytest
import yaml

from tests.deploy.chart import Release
from tests.test_docs import commands_of, refused_commands
from tests.tools import require

PUBLIC = set((Path(__file__).parents[1] / "public.txt").read_text().splitlines())

PRINT_FLAGS = """
import typer
from tokenyard.deploy.cli import app
for name, command in typer.main.get_command(app).commands.items():
    for flag in command.params:
        print(*(f"flag tokenyard {name} {each}" for each in flag.opts if each.startswith("-")), sep="\\n")
"""
PRINT_VALUES = "import json, tests.deploy.chart as chart; print(json.dumps(list(chart.EXAMPLES.values())))"


@pytest.fixture(scope="module")
def pages(previous):
    return [previous.checkout / "README.md", *(previous.checkout / "docs").glob("*.md")]


def test_its_documented_commands_parse(pages, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert sum(len(list(commands_of(page))) for page in pages) > 25
    assert [refusal for page in pages for refusal in refused_commands(page)] == []


def test_its_documented_scripts_and_make_targets_exist(pages):
    text = "".join(page.read_text("utf-8") for page in pages)
    scripts = {f"command {each}" for each in re.findall(r"python -m tokenyard\.bench\.[a-z]+", text)}
    assert scripts and scripts - PUBLIC == set()
    targets = set(re.findall(r"(?:^|`)make ([a-z-]+)", text, re.MULTILINE))
    assert targets
    makefile = (Path(__file__).parents[2] / "Makefile").read_text()
    assert targets - set(re.findall(r"^([a-z-]+):", makefile, re.MULTILINE)) == set()


def test_every_flag_of_its_commands_exists(previous):
    flags = set(previous.python("-c", PRINT_FLAGS, capture_output=True, check=True).stdout.splitlines()) - {""}
    assert flags and flags - {line.partition(" $")[0] for line in PUBLIC} == set()


def test_helm_can_upgrade_its_releases_with_their_values(previous):
    """Kubernetes refuses a change to a Deployment's selector."""

    def selectors(objects):
        return {each["metadata"]["name"]: each["spec"]["selector"] for each in objects if each["kind"] == "Deployment"}

    chart = previous.checkout / "deploy/helm/tokenyard"
    examples = json.loads(previous.python("-c", PRINT_VALUES, capture_output=True, check=True).stdout)
    for values in [*examples, yaml.safe_load((chart / "values.yaml").read_text())]:
        command = [require("helm"), "template", "tokenyard", chart, "--values=-"]
        before = subprocess.run(command, input=json.dumps(values), capture_output=True, text=True, check=True).stdout
        assert selectors(Release(values).objects) == selectors(filter(None, yaml.safe_load_all(before))) != {}
