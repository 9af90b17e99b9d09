"""The tables of Tokenyard's flags, and of vLLM's."""

import inspect
import re
from typing import get_args

import typer

from tests.reference_tables.markdown import as_markdown, code, paragraph, table
from tokenyard.deploy.cli import app
from tokenyard.deploy.flags import options
from tokenyard.deploy.flags.vllm_flags import ROWS

COMMANDS = typer.main.get_command(app).commands


def commands():
    rows = [(f"`{name}`", inspect.cleandoc(each.help).partition("\n")[0]) for name, each in COMMANDS.items()]
    return table(["Command", "Use it to"], rows)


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


def translated_flags():
    rows = [
        (code(row.metavars), as_markdown(row.text) + (f" Accepted: {code(row.accepted)}." if row.accepted else ""))
        for row in ROWS
        if row.translate
    ]
    return table(["Flag", "Here"], rows)


def untranslated_flags(are_refused):
    """The flags' names in order, each with any values that are accepted."""
    names = [
        f"`{flag}`" + (f" ({code(row.accepted)})" if row.accepted else "")
        for row in ROWS
        if not row.translate and (row.accepted is not None) == are_refused
        for flag in row.metavars
    ]
    return paragraph(", ".join(sorted(names, key=lambda name: name.lstrip("`-").lower())))


TABLES = {
    "commands": commands(),
    "process flags": serve_flags(options.ProcessOptions),
    "model flags": serve_flags(options.ModelOptions),
    "frontend flags": serve_flags(options.HttpOptions),
    "worker flags": serve_flags(options.EngineOptions),
    "fleet flags": serve_flags(options.FleetOptions, options.ServeOptions),
    "component flags": component_flags(),
    "translated vllm flags": translated_flags(),
    "ignored vllm flags": untranslated_flags(are_refused=False),
    "refused vllm flags": untranslated_flags(are_refused=True),
}
