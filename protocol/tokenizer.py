"""Reads a model's tokenizer: `tokenizer.json`, amended by the tokens and settings in the files beside it.

The amendments are those that transformers makes. But where its class for a family would replace a step of
`tokenizer.json` that no setting mentions, the file's step stays. transformers 5 drops SmolLM2's splitting of digits in
that way, although the model was trained with it.
"""

from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import tokenizers
from msgspec import Struct
from tokenizers import decoders, normalizers, pre_tokenizers

from . import kimi_tokenizer
from .checkpoint import read_json, read_settings, read_text
from .errors import SetupError

_GENERIC_CLASSES = ("PreTrainedTokenizer", "TokenizersBackend")
"""The transformers classes that take `tokenizer.json` as it is, whatever the settings say."""


class LoadedTokenizer(NamedTuple):
    """A tokenizer, with what the files beside it say about its special tokens."""

    backend: tokenizers.Tokenizer
    special_tokens: dict[str, str]  # by role, such as `bos_token`
    needs_bos: bool  # a prompt must open with a BOS, even if `tokenizer.json` adds none


class _AddedToken(Struct):
    content: str
    single_word: bool = False
    lstrip: bool = False
    rstrip: bool = False
    normalized: bool | None = None
    special: bool = False

    def converted(self, special: bool) -> tokenizers.AddedToken:
        special = special or self.special
        normalized = not special if self.normalized is None else self.normalized
        fields: dict[str, Any] = msgspec.structs.asdict(self) | {"normalized": normalized, "special": special}
        return tokenizers.AddedToken(**fields)


class _Settings(Struct):
    """The fields of `tokenizer_config.json` that can change a tokenizer."""

    tokenizer_class: str | None = None
    auto_map: Any = None  # names code that comes with the model
    added_tokens_decoder: dict[str, _AddedToken] | None = None  # by id
    add_bos_token: bool | None = None
    add_prefix_space: bool | None = None
    legacy: bool | None = None
    do_lower_case: bool | None = None
    strip_accents: bool | None = None
    tokenize_chinese_chars: bool | None = None
    split_special_tokens: bool | None = None

    @property
    def family(self) -> str:
        return (self.tokenizer_class or "").removesuffix("Fast")


class _ModelConfig(Struct):
    model_type: str | None = None
    bos_token_id: Any = None
    eos_token_id: Any = None
    text_config: "_ModelConfig | None" = None  # of a model that has other parts too

    def token_id(self, role: str) -> Any:
        """The `bos_token`'s or the `eos_token`'s, or else the text model's."""
        token = getattr(self, f"{role}_id")
        return self.text_config.token_id(role) if token is None and self.text_config else token


def read_tokenizer(folder: Path) -> LoadedTokenizer:
    """Loads a folder's tokenizer. Raises `SetupError` for a missing or malformed file, or an unsupported setting."""
    settings_path = folder / "tokenizer_config.json"
    settings = read_settings(settings_path, _Settings)
    backend = _read_backend(folder, settings)
    model = read_settings(folder / "config.json", _ModelConfig)
    if settings.split_special_tokens:
        raise SetupError(
            f"{settings_path} sets split_special_tokens, which would spell out even a chat template's own tokens. "
            "Remove it: the text of a message stays text in any case."
        )
    fields = read_json(settings_path, dict[str, Any], default={})
    if settings.added_tokens_decoder is None:  # an older layout
        fields |= read_json(folder / "special_tokens_map.json", dict[str, Any], default={})
    try:
        roles, others = _special_tokens(fields)
    except msgspec.ValidationError as error:
        raise SetupError(f"{settings_path} has a malformed special token: {error}.") from error
    if settings.family not in _GENERIC_CLASSES:
        roles = _implied_roles(backend, model, fields) | roles
        _apply_settings(backend, settings, model)
    _add_tokens(backend, _declared_tokens(folder, settings, backend), [*roles.values(), *others])
    # Gemma is useless without a BOS, and the files of Gemma 4 do not ask for one.
    needs_bos = bool(settings.add_bos_token) or "gemma" in (model.model_type or "")
    return LoadedTokenizer(backend, {role: token.content for role, token in roles.items()}, needs_bos)


def _read_backend(folder: Path, settings: _Settings) -> tokenizers.Tokenizer:
    path = folder / "tokenizer.json"
    if not path.exists():
        if not any(name in str(settings.auto_map) for name in kimi_tokenizer.CLASSES):
            raise SetupError(f"{folder} has no tokenizer.json. Save one with transformers.")
        names = {key: token.content for key, token in (settings.added_tokens_decoder or {}).items()}
        return kimi_tokenizer.read_kimi_tokenizer(folder, names)
    text = read_text(path)
    try:
        return tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # the library raises nothing narrower
        raise SetupError(f"{path} is not a tokenizer: {error}.") from error


def _special_tokens(fields: dict[str, Any]) -> tuple[dict[str, _AddedToken], list[_AddedToken]]:
    """The special tokens that have a role, and those that are only listed."""

    def token(value: object) -> _AddedToken:
        return _AddedToken(value) if isinstance(value, str) else msgspec.convert(value, _AddedToken)

    roles = {key: value for key, value in fields.items() if key.endswith("_token") and isinstance(value, str | dict)}
    listed = fields.get("extra_special_tokens")
    if isinstance(listed, dict):
        roles, listed = roles | listed, None
    others = msgspec.convert(listed or fields.get("additional_special_tokens") or [], list[Any])
    return {role: token(value) for role, value in roles.items() if value}, list(map(token, others))


def _implied_roles(
    backend: tokenizers.Tokenizer, model: _ModelConfig, fields: dict[str, Any]
) -> dict[str, _AddedToken]:
    """The BOS and EOS from `config.json`, for a checkpoint that leaves them to its family's defaults, like GPT-2."""
    added = backend.get_added_tokens_decoder()
    ids = {role: model.token_id(role) for role in ("bos_token", "eos_token")}
    return {
        role: _AddedToken(added[token].content)
        for role, token in ids.items()
        if role not in fields and isinstance(token, int) and token in added
    }


def _declared_tokens(folder: Path, settings: _Settings, backend: tokenizers.Tokenizer) -> list[_AddedToken]:
    """The added tokens that are declared outside `tokenizer.json`, in the order of their ids."""
    if (by_id := settings.added_tokens_decoder) is not None:
        return [by_id[key] for key in sorted(by_id, key=lambda key: (len(key), key))]
    ids, known = read_json(folder / "added_tokens.json", dict[str, int], default={}), backend.get_added_tokens_decoder()
    return [_AddedToken(content) for content in sorted(ids, key=ids.__getitem__) if ids[content] not in known]


def _add_tokens(backend: tokenizers.Tokenizer, declared: list[_AddedToken], special: list[_AddedToken]) -> None:
    """Adds the declared tokens, whose flags replace those in `tokenizer.json`, and any special token that is new."""
    names = {token.content for token in special}
    backend.add_tokens([token.converted(special=token.content in names) for token in declared])
    known = {token.content for token in backend.get_added_tokens_decoder().values()}
    backend.add_tokens([token.converted(special=True) for token in special if token.content not in known])


def _apply_settings(backend: tokenizers.Tokenizer, settings: _Settings, model: _ModelConfig) -> None:
    """Applies the settings to the tokenizer's steps. Where the two disagree, the setting wins."""
    if isinstance(normalizer := backend.normalizer, normalizers.BertNormalizer):
        switches = {
            "lowercase": settings.do_lower_case,
            "strip_accents": settings.strip_accents,
            "handle_chinese_chars": settings.tokenize_chinese_chars,
        }
        for name, value in switches.items():
            if value is not None:
                setattr(normalizer, name, value)
    pre_tokenizer: Any = backend.pre_tokenizer
    is_sequence = isinstance(pre_tokenizer, pre_tokenizers.Sequence)
    steps = list(pre_tokenizer) if is_sequence else [pre_tokenizer]
    byte_level = [step for step in steps if isinstance(step, pre_tokenizers.ByteLevel)]
    if settings.family == "LlamaTokenizer":
        # Other types of model borrow this class's name, and transformers then reads only `tokenizer.json`.
        stated = settings.legacy is not None or settings.add_prefix_space is not None
        if stated and model.model_type == "llama" and not byte_level:
            _set_llama_prefix(backend, settings.add_prefix_space is not False, bool(settings.legacy))
    elif settings.add_prefix_space is not None:
        for step in byte_level:
            step.add_prefix_space = settings.add_prefix_space
        for step in steps:
            if isinstance(step, pre_tokenizers.Metaspace) and not settings.add_prefix_space:
                step.prepend_scheme = "never"


def _set_llama_prefix(backend: tokenizers.Tokenizer, prefixed: bool, legacy: bool) -> None:
    """Sets where SentencePiece puts its leading space: nowhere, at the start, or (`legacy`) after added tokens too."""
    scheme = ("always" if legacy else "first") if prefixed else "never"
    backend.normalizer = None
    backend.pre_tokenizer = pre_tokenizers.Metaspace("▁", prepend_scheme=scheme, split=False)
    strip = [decoders.Strip(" ", left=1)] if prefixed else []
    backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), *strip])
