"""Which component may import which, and which of a component's packages may import which."""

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

ORDER = {
    "worker": "settings hf_overrides machine driver memory kv_cache engine ops models runner pooling startup "
    "kv_transfer server worker",
    "frontend": "collector keys settings core text images structured inputs fleet serving asgi "
    "tracing api revisions app server",
}
"""Each package or module may import only those before it."""


def imported_names(path):
    """Each name that a file imports from Tokenyard, as its parts after `tokenyard`."""
    package = ".".join(["tokenyard", *path.relative_to(ROOT).parent.parts])
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            names = [f"{module}.{alias.name}" for alias in node.names]
        else:
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        yield from (name.split(".")[1:] for name in names if name.startswith("tokenyard."))


def imported_components(path):
    return (name[0] for name in imported_names(path))


def modules_loaded_by(*modules):
    code = f"import sys, {', '.join(modules)}; print(*sys.modules)"
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()


@pytest.mark.parametrize("component", MAY_IMPORT)
def test_a_component_imports_only_those_below_it(component):
    imported = {each for path in (ROOT / component).rglob("*.py") for each in imported_components(path)}
    assert imported - {component} == MAY_IMPORT[component]


def test_deploy_reaches_up_to_bench_only_for_its_commands():
    importers = [path.name for path in (ROOT / "deploy").rglob("*.py") if "bench" in imported_components(path)]
    assert importers == ["cli.py"]


@pytest.mark.parametrize("module", ["frontend.server", "router.server", "worker.worker", "deploy.cli"])
def test_the_heavy_libraries_load_only_where_a_model_runs(module):
    assert {"torch", "transformers", "ray"}.isdisjoint(modules_loaded_by(f"tokenyard.{module}"))


@pytest.mark.parametrize("component", ORDER)
def test_imports_within_a_component_run_one_way(component):
    order, paths = ORDER[component].split(), sorted((ROOT / component).rglob("*.py"))
    parts = {path: path.relative_to(ROOT / component).parts[0].removesuffix(".py") for path in paths}
    assert set(parts.values()) == {*order, "__init__"}
    against = [
        (str(path.relative_to(ROOT)), name[1])
        for path, part in parts.items()
        for name in imported_names(path)
        if name[0] == component and order.index(name[1]) > order.index(part)
    ]
    assert against == []


@pytest.mark.parametrize(
    ("package", "barred"),
    [("worker/ops", "worker.engine"), ("frontend/structured/parsing", "frontend.structured.grammar")],
)
def test_a_package_does_without_a_neighbour_that_it_must_not_need(package, barred):
    names = {".".join(name) for path in (ROOT / package).rglob("*.py") for name in imported_names(path)}
    assert names
    assert [name for name in names if name.startswith(barred)] == []


def test_the_scheduler_the_sockets_and_the_simulated_runner_load_no_torch():
    folders = [ROOT / "worker" / package for package in ("kv_cache", "engine", "kv_transfer", "server")]
    modules = [f"tokenyard.worker.{folder.name}.{path.stem}" for folder in folders for path in folder.glob("[!_]*.py")]
    assert "torch" not in modules_loaded_by(*modules, "tokenyard.worker.runner.simulated")


@pytest.mark.parametrize("component", [*ORDER, "deploy"])
def test_the_tests_mirror_the_tree(component):
    def packages(root):
        return {path.parent.name for path in (root / component).glob("*/__init__.py")}

    assert packages(ROOT / "tests") == packages(ROOT) - {"core"}  # whose types have no behaviour apart from their users
