"""The settings of an embedder or a reranker that the frontend applies to its input texts and to its scores."""

from pathlib import Path

from msgspec import Struct, field

from ...protocol.checkpoint import read_settings
from ...protocol.errors import SetupError
from ...protocol.pipeline import MODEL_FILE, ModelConfig, read_saved_pipeline
from ...protocol.tasks import read_task
from ..core.errors import InvalidRequest

_BUILT_IN_PROMPTS = ("query", "document")  # empty, unless the checkpoint has its own


class Pipeline(Struct, frozen=True):
    """A pooling model's settings, as sentence-transformers reads them from its folder."""

    prompts: dict[str, str]  # by name; one goes before each input, or each query
    default_prompt: str
    lower_case: bool
    truncation_side: str  # "left" or "right"
    applies_sigmoid: bool  # to a reranker's logit; otherwise its activation is the identity

    def prompt(self, name: str | None) -> str:
        """The text of the prompt that a request names, or of the default prompt if it names none."""
        if name is None:
            return self.default_prompt
        if name not in self.prompts:
            advice = f"Use one of: {', '.join(self.prompts)}" if self.prompts else "It has none, so leave that out"
            raise InvalidRequest(
                f"`prompt_name` is {name!r}, but the model has no such prompt. {advice}.", "prompt_name"
            )
        return self.prompts[name]


class _ClassifierConfig(Struct):
    """The fields of `config.json` in which older versions of sentence-transformers keep a reranker's activation."""

    sentence_transformers: ModelConfig = field(default_factory=ModelConfig)
    sbert_ce_default_activation_function: str | None = None


class _Truncation(Struct):
    direction: str = "Right"


class _TokenizerFile(Struct):
    truncation: _Truncation | None = None


def read_pipeline(folder: Path) -> Pipeline:
    task = read_task(folder)
    saved = read_saved_pipeline(folder, task)
    prompts = {name: prompt or "" for name, prompt in saved.config.prompts.items()}
    if (name := saved.config.default_prompt_name) and name not in (*prompts, *_BUILT_IN_PROMPTS):
        raise SetupError(f"{folder / MODEL_FILE} has the default_prompt_name {name!r}, but no such prompt. Add it.")
    sigmoid = task == "rerank" and _applies_sigmoid(folder, saved.config)
    truncation = read_settings(folder / "tokenizer.json", _TokenizerFile).truncation or _Truncation()
    side = saved.truncation_side or truncation.direction.lower()
    return Pipeline(prompts, prompts.get(name or "", ""), saved.lower_case, side, sigmoid)


def _applies_sigmoid(folder: Path, config: ModelConfig) -> bool:
    """Whether a reranker's activation is the sigmoid. Raises `SetupError` unless it is that or the identity."""
    older = read_settings(folder / "config.json", _ClassifierConfig)
    named = config.activation_fn or older.sentence_transformers.activation_fn
    named = named or older.sbert_ce_default_activation_function or "torch.nn.Sigmoid"
    if not named.startswith("torch.") or not named.endswith((".Sigmoid", ".Identity")):
        raise SetupError(
            f"The reranker in {folder} has the activation {named}. Supported: torch's Sigmoid and Identity."
        )
    return named.endswith(".Sigmoid")
