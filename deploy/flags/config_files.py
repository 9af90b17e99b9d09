"""Reads the keys of a config file: YAML, as vLLM has it, if the file's name says so, and otherwise TOML."""

import re
import tomllib
from pathlib import Path
from typing import Any

import yaml

from ...protocol.checkpoint import read_text
from ...protocol.errors import SetupError


class _Loader(yaml.SafeLoader):
    """Takes 1e6 for a number and a date for text, as JSON and YAML 1.2 do. PyYAML follows YAML 1.1."""


_Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), None)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)


def read_keys(path: Path) -> dict[str, Any]:
    return _read_yaml(path) if path.suffix.lower() in (".yaml", ".yml") else _read_toml(path)


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise SetupError(f"{path} is not valid TOML: {error}. A YAML file's name must end in .yaml.") from error


def _read_yaml(path: Path) -> dict[str, Any]:
    try:
        root = yaml.compose(read_text(path), _Loader)
        return {} if root is None else _table(path, root, ("models", "keys"))
    except (yaml.YAMLError, RecursionError) as error:  # its message quotes the line, which may hold a key
        mark = getattr(error, "problem_mark", None)
        place = f" at line {mark.line + 1}, column {mark.column + 1}" if mark else ""
        raise SetupError(
            f"{path} is not valid YAML{place}. Indent with spaces, and quote a value that has * ! & @ or a colon."
        ) from None


def _table(path: Path, node: yaml.Node, lists: tuple[str, ...] = ()) -> dict[str, Any]:
    """The fields at the top of the file, or those of a table in one of its `lists`."""
    if not isinstance(node, yaml.MappingNode):
        raise SetupError(f"{path} needs keys with values at line {node.start_mark.line + 1}, as in `port: 8000`.")
    table: dict[str, Any] = {}
    for key_node, value in node.value:
        if (key := str(_value(key_node))) in table:
            raise SetupError(f"{path} sets {key} twice, the second time at line {key_node.start_mark.line + 1}.")
        lists_tables = key in lists and isinstance(value, yaml.SequenceNode)
        table[key] = [_table(path, each) for each in value.value] if lists_tables else _value(value)
    return table


def _value(node: yaml.Node) -> object:
    """A flag's value. A scalar stays as it was typed, since YAML would read the key 0123 as 83, and 1.10 as 1.1."""
    if isinstance(node, yaml.MappingNode):
        return _Loader("").construct_object(node, deep=True)
    if isinstance(node, yaml.SequenceNode):
        return list(map(_value, node.value))
    if node.tag.startswith("!"):  # YAML has taken the start of the text for a tag
        raise yaml.MarkedYAMLError(problem_mark=node.start_mark)
    return None if node.tag == "tag:yaml.org,2002:null" else node.value
