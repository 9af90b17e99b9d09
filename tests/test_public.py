"""The public names, derived from the code, are those recorded in public.txt. docs/compatibility.md has the promise.

Each line of the record is one name, and begins with its kind. To rewrite the record from the code, run this file with
RECORD_PUBLIC=1.
"""

import asyncio
import importlib
import itertools
import os
import re
from pathlib import Path

import pytest
import typer
from prometheus_client.parser import text_string_to_metric_families

from tests.frontend.site import MODEL, Client, listen, running_site
from tokenyard.deploy.cli import app
from tokenyard.deploy.flags.vllm_flags import ROW_OF
from tokenyard.frontend.api.pooling.embeddings import NativeEmbedding, NativeEmbeddingRequest
from tokenyard.frontend.api.pooling.rerank import RankedText
from tokenyard.frontend.inputs.model import load_model
from tokenyard.protocol.errors import SetupError
from tokenyard.protocol.routing import Fleet, Member, Occupancy, WorkerInfo
from tokenyard.router.exporter import exporting

ROOT = Path(__file__).parent.parent
RECORD = Path(__file__).with_name("public.txt")
TOKENYARD = typer.main.get_command(app)


def command_names(name, command):
    """The command, and each of its arguments and flags with the environment variables that set it."""
    yield f"command {name}"
    context = typer.Context(command, **command.context_settings)
    places = itertools.count(1)
    for parameter in command.params:
        variables = [parameter.envvar] if isinstance(parameter.envvar, str) else list(parameter.envvar or ())
        if parameter.param_type_name == "argument":
            spellings = [f"argument {name} {next(places)}"]
        else:
            spellings = [f"flag {name} {flag}" for flag in (*parameter.opts, *parameter.secondary_opts)]
            if context.auto_envvar_prefix and parameter.allow_from_autoenv and not variables:
                variables = [f"{context.auto_envvar_prefix}_{parameter.name.upper()}"]
        yield from (" ".join([spelling, *(f"${variable}" for variable in variables)]) for spelling in spellings)


def script_names():
    """The modules of `bench` that run under `python -m`. Those that take flags have a Typer function, `main`."""
    for path in (ROOT / "bench").rglob("*.py"):
        _, is_script, entry = path.read_text().partition('if __name__ == "__main__":')
        if not is_script:
            continue
        module = ".".join(["tokenyard", *path.relative_to(ROOT).with_suffix("").parts])
        name = f"python -m {module.removesuffix('.__main__')}"
        if "(main)" in entry:
            script = typer.Typer(add_completion=False)
            script.command()(importlib.import_module(module).main)
            yield from command_names(name, typer.main.get_command(script))
        else:
            yield f"command {name}"


def config_names(path):
    """The keys that a config file may have, at its top and in a model's table, found by trying each flag's name."""
    flags = {flag for command in TOKENYARD.commands.values() for each in command.params for flag in each.opts}
    for key in {"name", *(flag.lstrip("-").replace("_", "-") for flag in flags)}:
        for table in ("", "[[models]]"):
            path.write_text(f"{table}\n{key} = 00:00:00")  # no key takes a time, so a known one is refused for that
            with pytest.raises(SetupError) as refusal:
                TOKENYARD.commands["serve"].make_context("serve", ["--config", str(path)], typer.Context(TOKENYARD))
            if f"gives {key} " in str(refusal.value):
                yield " ".join(filter(None, ["config", table, key]))


def route_names(routes):
    """Every route, including those that the OpenAPI document leaves out. The page's own files are not public."""
    for route in routes:
        if not route.path.startswith("/page/"):
            yield from (f"route {route.path} {method}" for method in route.methods)


def openapi_names(document):
    """The parameters and schemas of each route, and the fields of each schema."""
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            route = f"route {path} {method.upper()}"
            yield from (f"{route} parameter {each['name']}" for each in operation.get("parameters", ()))
            for role, part in {"body": operation.get("requestBody"), **operation["responses"]}.items():
                yield from (f"{route} {role} {schema}" for schema in re.findall(r"/schemas/(\w+)", str(part)))
    for name, schema in document["components"]["schemas"].items():
        yield from (f"field {name}.{field}" for field in schema.get("properties", ()))


def other_field_names():
    """The fields of the bodies that the OpenAPI document leaves out: llama.cpp's embeddings, and TEI's reranking."""
    for struct in (NativeEmbeddingRequest, NativeEmbedding, RankedText):
        yield from (f"field {struct.__name__}.{field}" for field in struct.__struct_encode_fields__)


def series_names(exporter, client):
    """The series in a scrape, each with its type and its labels' names."""
    for family in text_string_to_metric_families(client.get("/metrics").text):
        assert family.samples, f"{family.name} has no sample to take its labels from"
        for sample in family.samples:
            yield f"series {exporter} {sample.name}{{{','.join(sorted(sample.labels))}}} {family.type}"


def frontend_names(model):
    with running_site(model) as site:
        site.add_worker()
        yield from route_names(site._server.config.app._api.routes)
        yield from openapi_names(site.get("/openapi.json").json)
        yield from series_names("frontend", site)


async def router_names():
    async def fleet():
        return Fleet(1, [Member(WorkerInfo("w0", MODEL, "address", "host", 1), Occupancy())])

    with listen() as unused:
        port = unused.getsockname()[1]
    with exporting(("127.0.0.1", port), fleet):
        return await asyncio.to_thread(list, series_names("router", Client(port)))


def test_the_public_names_are_the_recorded_ones(smollm2, tmp_path):
    names = set(
        itertools.chain(
            command_names("tokenyard", TOKENYARD),
            *(command_names(f"tokenyard {name}", command) for name, command in TOKENYARD.commands.items()),
            (f"vllm flag {flag}" for flag, row in ROW_OF.items() if row.accepted != ()),  # those that are accepted
            script_names(),
            other_field_names(),
            config_names(tmp_path / "config.toml"),
            frontend_names(load_model(MODEL, smollm2)),
            asyncio.run(router_names()),
        )
    )
    if os.environ.get("RECORD_PUBLIC"):
        RECORD.write_text("".join(f"{name}\n" for name in sorted(names)))
    recorded = set(RECORD.read_text().splitlines())
    changes = [f"removed: {name}" for name in sorted(recorded - names)]
    changes += [f"added:   {name}" for name in sorted(names - recorded)]
    advice = (
        "To remove or rename a public name breaks its users: keep the old name working. If the change is meant, put it "
        "in the docs and CHANGELOG.md, and record it: RECORD_PUBLIC=1 pytest tests/test_public.py"
    )
    if changes:
        pytest.fail("\n".join(["The public names differ from tests/public.txt.", *changes, advice]), pytrace=False)
