"""The release's number is in pyproject.toml. Files that cannot read it from there must repeat it exactly."""

import re
import tomllib
from pathlib import Path

import yaml

ROOT = Path(__file__).parents[2]
RELEASE = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]


def test_the_chart_is_of_this_release():
    chart = yaml.safe_load((ROOT / "deploy/helm/tokenyard/Chart.yaml").read_text())
    assert (chart["version"], chart["appVersion"]) == (RELEASE, RELEASE)


def test_the_documented_images_have_the_tag_that_the_chart_looks_for():
    pages = [
        ROOT / "README.md",
        ROOT / "deploy/Dockerfile",
        ROOT / "examples/kuberay.yaml",
        *(ROOT / "docs").rglob("*.md"),
    ]
    assert {tag for page in pages for tag in re.findall(r"tokenyard:([\d.]+)-", page.read_text("utf-8"))} == {RELEASE}
