"""Which component may import which."""

import ast
import importlib.util
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
MAY_IMPORT = {
    "protocol": set(),
    "frontend": {"protocol"},
    "router": {"protocol"},
    "worker": {"protocol"},
    "bench": {"protocol", "router", "worker", "deploy"},
}


def imported_components(path):
    package = ".".join(["tokenyard", *path.relative_to(ROOT).parent.parts])
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            names = [f"{module}.{alias.name}" for alias in node.names]
        else:
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        yield from (name.split(".")[1] for name in names if name.startswith("tokenyard."))


@pytest.mark.parametrize("component", MAY_IMPORT)
def test_a_component_imports_only_those_below_it(component):
    imported = {each for path in (ROOT / component).rglob("*.py") for each in imported_components(path)}
    assert imported - {component} == MAY_IMPORT[component]


def test_deploy_reaches_up_to_bench_only_for_its_commands():
    importers = [path.name for path in (ROOT / "deploy").rglob("*.py") if "bench" in imported_components(path)]
    assert importers == ["cli.py"]


@pytest.mark.parametrize("module", ["frontend.server", "router.server", "worker.worker", "deploy.cli"])
def test_the_heavy_libraries_load_only_where_a_model_runs(module):
    code = f"import sys, tokenyard.{module}; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert {"torch", "transformers", "ray"}.isdisjoint(loaded)
