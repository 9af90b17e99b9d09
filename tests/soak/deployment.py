"""The files that the soak serves: two small random models, their adapters, and a config with tenants and tiers."""

import shutil
from dataclasses import dataclass
from pathlib import Path

import tokenizers
import yaml

from tests.adapters import write_adapter
from tests.worker.checkpoints import MULTIMODAL_VARIANTS, make_checkpoint
from tests.worker.images import make_vision_checkpoint

WINDOWED, HYBRID = "windowed", "hybrid"  # gpt-oss has experts and windows; Qwen3.5 has states and takes images
ADAPTERS = {WINDOWED: ("sql", "legal", "poetry"), HYBRID: ("charts", "changing")}
ADAPTER_SLOTS = 2  # so the first model's adapters take turns
WORKERS_PER_MODEL = 2
TENANTS = LIMITED, *UNLIMITED = "trial", "search", "nightly"
ADMIN_KEY = "the-admin-key"
VALID_KEYS = 3  # of each tenant at a time, so that none is revoked while a request that has it is on its way

_VISION_TOKENS = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>"]
_ADAPTED = {
    WINDOWED: {"model.layers.0.self_attn.v_proj": (64, 64), "model.layers.1.self_attn.o_proj": (64, 128)},
    HYBRID: {
        "model.language_model.layers.0.linear_attn.in_proj_qkv": (160, 64),
        "model.language_model.layers.1.mlp.down_proj": (64, 96),
    },
}


def write_models(folder, real_model):
    """Writes every checkpoint and adapter that a `Deployment` may name. They have the real model's tokenizer."""
    tokenizer = tokenizers.Tokenizer.from_file(str(real_model / "tokenizer.json"))
    tokenizer.add_special_tokens(_VISION_TOKENS)
    sizes = {"vocab_size": tokenizer.get_vocab_size()}
    text = MULTIMODAL_VARIANTS["qwen3_5"][1]["text_config"] | sizes
    image_token = tokenizer.token_to_id("<|image_pad|>")
    for model in (
        *(make_checkpoint(folder / f"{WINDOWED}-{seed}", "gpt_oss", seed=seed, **sizes) for seed in (0, 1)),
        make_vision_checkpoint(folder / HYBRID, "qwen3_5", text_config=text, image_token_id=image_token),
    ):
        tokenizer.save(str(model / "tokenizer.json"))
        shutil.copyfile(real_model / "tokenizer_config.json", model / "tokenizer_config.json")
    for model, names in ADAPTERS.items():
        for seed, name in enumerate(f"{name}-{version}" for name in names for version in (0, 1)):
            write_adapter(folder / name, seed, _ADAPTED[model], lora_alpha=32)
    return folder


@dataclass
class Deployment:
    """The config file. Each count of changes picks one of two versions, or the next set of keys."""

    path: Path
    models: Path  # from `write_models`
    settings: dict  # of the engine and its cache
    limited_requests: int  # that the `LIMITED` tenant may have open
    weights_changes: int = 0  # of the `WINDOWED` model
    adapter_changes: int = 0  # of the adapter "changing"
    key_changes: int = 0

    def key(self, tenant, age=0):
        """The tenant's newest key, or the one that was newest `age` changes ago."""
        return f"{tenant}-key-{self.key_changes - age}"

    def write(self):
        rights = {
            "trial": {"max-concurrent-requests": self.limited_requests, "tokens-per-minute": 10**9},
            "search": {"weight": 3},
            "nightly": {"best-priority": 1},
        }
        config = self.settings | {
            "log-level": "warning",
            "admin-key": ADMIN_KEY,
            "workers": WORKERS_PER_MODEL,
            "enable-lora": True,
            "max-loras": ADAPTER_SLOTS,
            "kv-disk-path": str(self.path.with_name("kv")),
            "models": [self._table(WINDOWED, f"{WINDOWED}-{self.weights_changes % 2}"), self._table(HYBRID, HYBRID)],
            "keys": [
                {"name": name, "key": [self.key(name, age) for age in range(VALID_KEYS)]} | rights[name]
                for name in TENANTS
            ],
        }
        (partial := self.path.with_suffix(".partial")).write_text(yaml.safe_dump(config))
        partial.replace(self.path)

    def _table(self, model, folder):
        versions = {name: self.adapter_changes % 2 if name == "changing" else 0 for name in ADAPTERS[model]}
        adapters = [f"{name}={self.models}/{name}-{version}" for name, version in versions.items()]
        return {"name": model, "model": str(self.models / folder), "lora-modules": adapters}
