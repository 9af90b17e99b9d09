"""Makes a simulated engine from a model's `config.json` alone, without torch."""

from functools import partial
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta, Struct, structs

from ...protocol.adapter import LoraSupport
from ...protocol.blocks import BLOCK_SIZE
from ...protocol.checkpoint import convert_json
from ...protocol.model import ModelCard
from ..engine.engine import Engine
from ..engine.step import Limits
from ..hf_overrides import config_origin, read_fields
from ..runner.simulated import SIMULATED_BLOCK_BYTES, SimulatedEncoder, SimulatedRunner
from ..runner.simulated_timing import Timing
from ..settings import EngineSettings
from .adapter_sizing import DEFAULT_SLOTS, max_lora_rank
from .sizing import KVNeeds, wanted_context
from .state_sizing import StateNeeds

_Count = Annotated[int, Meta(ge=1)]


class _Dimensions(Struct):
    """All that a simulated engine reads of most configs."""

    vocab_size: int
    max_position_embeddings: int


class _GatedDelta(Struct):
    """What it reads besides of a hybrid model's."""

    num_hidden_layers: _Count
    linear_num_key_heads: _Count
    linear_num_value_heads: _Count
    linear_key_head_dim: _Count
    linear_value_head_dim: _Count
    linear_conv_kernel_dim: _Count
    layer_types: list[str] | None = None
    full_attention_interval: _Count = 4

    @property
    def state_bytes(self) -> int:
        """The matrices in float32, and the convolution's last inputs in 16 bits."""
        layers = self.num_hidden_layers - self.num_hidden_layers // self.full_attention_interval
        if self.layer_types:
            layers = self.layer_types.count("linear_attention")
        values = self.linear_num_value_heads * self.linear_value_head_dim
        channels = 2 * self.linear_num_key_heads * self.linear_key_head_dim + values
        return layers * (4 * values * self.linear_key_head_dim + 2 * (self.linear_conv_kernel_dim - 1) * channels)


# Gemma 3's published configs leave these to transformers' defaults, and importing that would import torch.
_TEXT_DEFAULTS = {"gemma3": {"vocab_size": 262_208, "max_position_embeddings": 131_072}}


def simulated_engine(settings: EngineSettings) -> Engine:
    """Its speed and its KV are those of `Timing`. A hybrid model adds a recurrent state of that model's size."""
    folder, timing = Path(settings.folder), Timing.fixed(settings.simulated_step_s)
    fields, origin = _text_fields(folder, settings.hf_overrides), config_origin(folder, settings.hf_overrides)
    model, block_bytes = convert_json(fields, _Dimensions, origin), timing.kv_bytes_per_token * BLOCK_SIZE
    sequences, step_tokens = settings.max_num_seqs or 256, settings.max_num_batched_tokens or 8192
    wanted = wanted_context(settings, model.max_position_embeddings)
    limits, needs = Limits(0, wanted, sequences, step_tokens, settings.speculate or 0), KVNeeds(block_bytes, 0, 0, 0, 0)
    budget = settings.kv_cache_memory_bytes or timing.kv_tokens * timing.kv_bytes_per_token
    if "linear_num_value_heads" in fields and (state_bytes := convert_json(fields, _GatedDelta, origin).state_bytes):
        timing = structs.replace(timing, state_blocks=-(-state_bytes // block_bytes))
        states = StateNeeds.of(timing.state_blocks * block_bytes, limits, bool(settings.max_model_len))
        wire_bytes = SIMULATED_BLOCK_BYTES, timing.state_blocks * SIMULATED_BLOCK_BYTES
        limits, budget = states.fit(settings, structs.replace(limits, wire_bytes=wire_bytes), needs, budget)
    context, blocks, _ = needs.fit(settings, wanted, budget)
    paced = settings.max_num_batched_tokens is None and settings.simulated_step_s is None
    limits = structs.replace(limits, blocks=blocks, model_len=context, paced=paced)
    card = ModelCard(
        "simulated", BLOCK_SIZE, model.vocab_size, context, settings.prefix_caching, max_num_seqs=limits.sequences
    )
    runner = SimulatedRunner(timing, model.vocab_size, BLOCK_SIZE, limits.drafts)
    # A frontend sends images only to the families whose layout it knows.
    encoder = SimulatedEncoder(runner) if "vision_config" in fields and not settings.language_model_only else None
    if settings.adapter_store is None:
        return Engine(card, limits, runner, SIMULATED_BLOCK_BYTES, image_encoder=encoder)
    lora = LoraSupport(settings.max_loras or DEFAULT_SLOTS, max_lora_rank(settings))
    load_adapter = partial(runner.load_adapter, Path(settings.adapter_store), lora)
    return Engine(structs.replace(card, lora=lora), limits, runner, SIMULATED_BLOCK_BYTES, load_adapter, encoder)


def _text_fields(folder: Path, overrides: dict[str, Any]) -> dict[str, Any]:
    """Those of the text model, which a multimodal config has in its `text_config`."""
    fields = read_fields(folder, overrides)
    if isinstance(text := fields.get("text_config"), dict):
        fields = fields | _TEXT_DEFAULTS.get(str(fields.get("model_type")), {}) | text
    return fields
