"""Reads a sentence-transformers model's saved modules and settings, and refuses those that Tokenyard cannot serve.

The frontend applies the settings for text, and the worker applies the modules.
"""

from pathlib import Path
from typing import Any, Literal

from msgspec import Struct

from .checkpoint import read_json, read_settings
from .errors import SetupError

MODULES_FILE, MODEL_FILE = "modules.json", "config_sentence_transformers.json"

_TRANSFORMER_FILES = [
    f"sentence_{family}_config.json"
    for family in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
]
_OLDER_NAMES = {"model_args": "model_kwargs", "tokenizer_args": "processor_kwargs", "config_args": "config_kwargs"}

# Each of these settings is either applied, or makes no difference to what the library computes for one input.
_SERVED_SETTINGS = {"max_seq_length", "do_lower_case", "unpad_inputs", "query_length", "document_length"}
_SERVED_ARGUMENTS = {
    "model_kwargs": {"trust_remote_code", "dtype", "torch_dtype", "attn_implementation", "add_pooling_layer"},
    "processor_kwargs": {"trust_remote_code", "model_max_length", "truncation_side", "padding_side", "use_fast"},
    "config_kwargs": {"trust_remote_code", "use_cache"},
}


def _plain_text(task: str, output: str, name: str) -> dict[str, object]:
    """The settings of a Transformer that takes text with no chat template, and passes on one output."""
    modalities = {"text": {"method": "forward", "method_output_name": output}}
    return {"transformer_task": task, "modality_config": modalities, "module_output_name": name}


_FIXED_SETTINGS = {
    "embed": _plain_text("feature-extraction", "last_hidden_state", "token_embeddings"),
    "rerank": _plain_text("sequence-classification", "logits", "scores"),
}


class ModuleEntry(Struct):
    """One of the modules in `modules.json`."""

    path: str
    type: str

    @property
    def kind(self) -> str:
        """The module's class name. The library's own lose their package, since they move between versions."""
        return self.type.rpartition(".")[2] if self.type.startswith("sentence_transformers.") else self.type


class ModelConfig(Struct):
    """The settings in `config_sentence_transformers.json`."""

    model_type: str = "SentenceTransformer"
    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None
    truncate_dim: int | None = None
    activation_fn: str | None = None


class TokenizerConfig(Struct):
    """Tokenizer settings from `tokenizer_config.json`, or from `processor_kwargs`, which take precedence."""

    model_max_length: float | None = None  # a huge number stands for no limit
    max_len: float | None = None  # its older name
    truncation_side: Literal["left", "right"] | None = None
    chat_template: Any = None


class _TransformerConfig(Struct):
    """The Transformer module's settings, from `sentence_bert_config.json` or one of its older names."""

    max_seq_length: float | None = None
    do_lower_case: bool | None = None
    processor_kwargs: TokenizerConfig | None = None
    tokenizer_args: TokenizerConfig | None = None


class SavedPipeline(Struct, frozen=True):
    """What sentence-transformers would load from a folder."""

    modules: list[ModuleEntry]  # those after the Transformer
    config: ModelConfig
    lower_case: bool
    max_length: int | None  # in tokens: where the library would cut an input
    truncation_side: Literal["left", "right"] | None


def read_saved_pipeline(folder: Path, task: str) -> SavedPipeline:
    """Reads and checks a folder's sentence-transformers pipeline. `task` is "embed" or "rerank"."""
    config = read_settings(folder / MODEL_FILE, ModelConfig)
    tokenizer = read_settings(folder / "tokenizer_config.json", TokenizerConfig)
    if task == "rerank" and not (config.model_type == "CrossEncoder" and (folder / MODULES_FILE).exists()):
        _refuse_chat_template(folder, tokenizer)  # the library takes it for a bare classifier, with no settings
        modules, config, transformer = [], ModelConfig(), _TransformerConfig()
    else:
        modules, transformer = _read_modules(folder / MODULES_FILE, task), _read_transformer(folder, task)
    if task == "embed" and config.model_type != "SentenceTransformer":
        raise SetupError(
            f"{folder / MODEL_FILE} has the model_type {config.model_type!r}. "
            "Supported: SentenceTransformer and CrossEncoder."
        )
    given = transformer.tokenizer_args or transformer.processor_kwargs or TokenizerConfig()
    length = given.model_max_length or transformer.max_seq_length or tokenizer.model_max_length or tokenizer.max_len
    side = given.truncation_side or tokenizer.truncation_side
    return SavedPipeline(modules, config, bool(transformer.do_lower_case), int(length) if length else None, side)


def _read_modules(path: Path, task: str) -> list[ModuleEntry]:
    """Checks the list in `modules.json`, and returns the modules that follow the Transformer."""
    modules = read_json(path, list[ModuleEntry])
    kinds = [module.kind for module in modules]
    if task == "rerank":
        served, rule = kinds == ["Transformer"], "in a CrossEncoder: one Transformer that classifies sequences"
    else:
        served = kinds[:2] == ["Transformer", "Pooling"] and set(kinds[2:]) <= {"Dense", "Normalize"}
        rule = "in an embedder: a Transformer, then Pooling, then any of Dense and Normalize"
    if not served:
        raise SetupError(f"{path} has the modules {', '.join(kinds)}. Supported {rule}.")
    if Path(modules[0].path).parts:
        raise SetupError(
            f"{path} has its Transformer in {modules[0].path}, and only one in the top folder is read. "
            "Load the model in sentence-transformers and save it again, which puts it there."
        )
    for place in (Path(module.path) for module in modules):
        if place.is_absolute() or ".." in place.parts:
            raise SetupError(f"{path} has a module in {place}. Move it into the model's folder.")
    return modules[1:]


def _read_transformer(folder: Path, task: str) -> _TransformerConfig:
    for path in filter(Path.exists, (folder / name for name in _TRANSFORMER_FILES)):
        if settings := read_json(path, dict[str, Any]):
            for key, value in settings.items():
                if value and not _is_served(_OLDER_NAMES.get(key, key), value, task):
                    raise SetupError(
                        f"{path} sets {key} to {value!r}, which is not supported. "
                        "Without it the model would give other results than in sentence-transformers."
                    )
            return read_json(path, _TransformerConfig)
    return _TransformerConfig()


def _is_served(key: str, value: object, task: str) -> bool:
    """Whether Tokenyard computes what sentence-transformers would with this setting of the Transformer."""
    if key in _SERVED_ARGUMENTS:
        return isinstance(value, dict) and value.keys() <= _SERVED_ARGUMENTS[key]
    return key in _SERVED_SETTINGS or value == _FIXED_SETTINGS[task].get(key)


def _refuse_chat_template(folder: Path, tokenizer: TokenizerConfig) -> None:
    if (path := folder / "chat_template.jinja").exists() or tokenizer.chat_template:
        raise SetupError(
            f"{path if path.exists() else folder / 'tokenizer_config.json'} has a chat template, through which "
            "sentence-transformers would put each query and document. That is not supported. If the model was "
            "trained on plain pairs of texts, remove the template."
        )
