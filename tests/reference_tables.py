"""Writes the manual's tables of flags and of series from the code. `make docs` runs it.

A page marks a table's place with the lines `<!-- generated: NAME -->` and `<!-- end -->`, where NAME is in `TABLES`.
"""

import inspect
import re
from pathlib import Path
from typing import get_args

import typer

from tokenyard.deploy.cli import app
from tokenyard.deploy.flags import options
from tokenyard.frontend.serving.series import FAMILIES
from tokenyard.protocol.metrics import worker_series
from tokenyard.protocol.routing import Fleet, Member, Occupancy, WorkerInfo

DOCS = Path(__file__).parent.parent / "docs"
MARKED = re.compile(r"(<!-- generated: ([^>]+) -->\n).*?(<!-- end -->)", re.DOTALL)
COMMANDS = typer.main.get_command(app).commands


def table(heading, rows):
    escaped = [[cell.replace("|", r"\|") for cell in row] for row in [heading, *rows]]
    lines = [f"| {' | '.join(row)} |\n" for row in escaped]
    return "".join([lines[0], "|---" * len(heading) + "|\n", *lines[1:]])


def code(names):
    return ", ".join(f"`{name}`" for name in names)


def as_markdown(help_text):
    """Marks as code the flags, file names and symbols in a help text."""
    return re.sub(r"--[a-z-]+|\w*\.(?:json|toml|yaml)\b|\*|\{[{%]", r"`\g<0>`", help_text)


def flag_row(flag):
    """A flag's spelling, its default and its meaning. A sentence "Default: …" in its help gives the default."""
    name, *aliases = (each for each in flag.opts if "_" not in each)
    aliases += [each for each in flag.envvar or () if not each.startswith("TOKENYARD_")]
    stated = re.search(r" Default: (.+?)\.(?= |$)", flag.help)
    meaning = as_markdown(flag.help.replace(stated[0], "") if stated else flag.help)
    if stated:
        default = as_markdown(stated[1])
    elif flag.is_flag:
        default = "on" if flag.default else "off"
    else:
        default = "none" if flag.default is None else f"`{flag.default}`"
    value = "" if flag.is_flag else f" {flag.metavar or '|'.join(get_args(flag.type_descriptor.annotation))}"
    return f"`{name}{value}`", default, meaning + (f" Also {code(aliases)}." if aliases else "")


def flag_rows(command, *classes):
    """The flags of a command that these classes declare themselves, without those that they inherit."""
    flags = {each.name: each for each in COMMANDS[command].params if each.param_type_name == "option"}
    return [flag_row(flags[name]) for each in classes for name in inspect.get_annotations(each) if name in flags]


def serve_flags(*classes):
    return table(["Flag", "Default", "Meaning"], flag_rows("serve", *classes))


def component_flags():
    rows = [
        (f"`{command}`", *row)
        for command in ("router", "frontend", "supervisor", "worker")
        for row in flag_rows(command, getattr(options, f"{command.title()}Options"))
    ]
    return table(["Command", "Flag", "Default", "Meaning"], rows)


def series_table(series):
    """`series` gives each one's name, with neither the prefix nor a counter's suffix, its type, labels and meaning."""
    rows = [
        (f"`{name}{'_total' if kind == 'counter' else ''}`", kind, code(labels), meaning)
        for name, kind, labels, meaning in series
    ]
    return table(["Name", "Type", "Labels", "Measures"], rows)


def frontend_series(by_key):
    return series_table(
        (name, each.kind, each.labels, each.meaning)
        for name, each in FAMILIES.items()
        if ("key" in each.labels) == by_key
    )


def workers_series():
    fleet = Fleet(1, [Member(WorkerInfo("w0", "model", "address", "host", 1), Occupancy())])
    return series_table(
        (each.name.removeprefix("tokenyard_"), each.type, each.samples[0].labels, each.documentation)
        for each in worker_series(fleet)
    )


TABLES = {
    "process flags": serve_flags(options.ProcessOptions),
    "model flags": serve_flags(options.ModelOptions),
    "frontend flags": serve_flags(options.HttpOptions),
    "worker flags": serve_flags(options.EngineOptions),
    "fleet flags": serve_flags(options.FleetOptions, options.ServeOptions),
    "component flags": component_flags(),
    "frontend series": frontend_series(by_key=False),
    "key series": frontend_series(by_key=True),
    "worker series": workers_series(),
}


def regenerated(page):
    """A page's text, with each of its marked tables as the code now gives it."""
    return MARKED.sub(lambda marked: f"{marked[1]}\n{TABLES[marked[2]]}\n{marked[3]}", page)


if __name__ == "__main__":
    for path in DOCS.glob("*.md"):
        path.write_text(regenerated(path.read_text(encoding="utf-8")), encoding="utf-8")
