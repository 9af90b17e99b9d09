"""What sentence-transformers' config files say to do with a text before it is tokenized."""

from pathlib import Path

from msgspec import Struct

from ...protocol.checkpoint import read_json


class Pipeline(Struct, frozen=True):
    prompt: str  # goes before each input, or each query
    lower_case: bool


class _Config(Struct):
    """From either of the two files."""

    do_lower_case: bool = False
    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None


def read_pipeline(folder: Path) -> Pipeline:
    paths = folder / "config_sentence_transformers.json", folder / "sentence_bert_config.json"
    model, module = (read_json(path, _Config) if path.exists() else _Config() for path in paths)
    return Pipeline(model.prompts.get(model.default_prompt_name or "") or "", module.do_lower_case)
