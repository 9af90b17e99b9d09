"""The response of `/props`: a model's context length, chat template and default settings."""

from importlib.metadata import version
from typing import Any

from msgspec import Struct

from ....protocol.model import ModelCard
from ...inputs.defaults import Defaults
from ...inputs.model import AnyModel, Model
from .settings import Settings


class DefaultSettings(Struct):
    params: dict[str, Any]
    n_ctx: int


class Props(Struct, kw_only=True):
    default_generation_settings: DefaultSettings
    total_slots: int  # the sequences that the model's workers run at once
    model_alias: str
    model_path: str  # also the model's name, since a client has no use for the server's folders
    chat_template: str
    chat_template_caps: dict[str, Any]
    bos_token: str
    eos_token: str
    build_info: str
    modalities: dict[str, bool]
    model_ftype: str = "safetensors"
    media_marker: str = ""
    endpoint_slots: bool = False
    endpoint_props: bool = False
    endpoint_metrics: bool = True
    ui: bool = False
    ui_settings: dict[str, Any] = {}
    is_sleeping: bool = False
    cors_proxy_enabled: bool = False


def describe(model: AnyModel, card: ModelCard, workers: int, server: str) -> Props:
    template = model.template_for(has_tools=True) if isinstance(model, Model) else None
    defaults = model.defaults if isinstance(model, Model) else Defaults()
    settings = Settings(logit_bias=list(defaults.logit_bias.items())).with_defaults(defaults)
    arguments = template.caps.arguments if template else None
    return Props(
        default_generation_settings=DefaultSettings(settings.described(model.tokenizer), card.max_model_len),
        total_slots=workers * card.max_num_seqs,
        model_alias=model.name,
        model_path=model.name,
        chat_template=template.source if template else "",
        chat_template_caps={
            "supports_system_role": bool(template and template.caps.system),
            "supports_tools": bool(template and template.caps.tools),
            "supports_tool_calls": arguments is not None,
            "supports_parallel_tool_calls": arguments is not None,
            "supports_object_arguments": arguments == "object",
            "supports_string_content": True,
            "supports_typed_content": False,
            "supports_preserve_reasoning": bool(template and "reasoning_content" in template.source),
            "supports_reasoning_effort": bool(template and "reasoning_effort" in template.source),
            "reasoning_effort_levels": [],
            "reasoning_effort_rejected": [],
        },
        bos_token=model.special_tokens.get("bos_token", ""),
        eos_token=model.special_tokens.get("eos_token", ""),
        build_info=f"{server}-{version('tokenyard')}",
        modalities={"vision": "vision" in model.skills, "video": False, "audio": False},
    )
