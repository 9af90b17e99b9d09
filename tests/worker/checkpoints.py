"""Small random checkpoints, and what transformers makes of them."""

import tokenizers
import torch
from transformers import AutoConfig, AutoModelForCausalLM

VOCAB_SIZE = 211
SPECIAL = ["<|endoftext|>", "<|start|>", "<|end|>"]

_SMALL = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 64,
    "intermediate_size": 90,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_LLAMA3_ROPE = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}
_YARN_ROPE = {"factor": 4.0, "original_max_position_embeddings": 64}
_WINDOW = {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1}

VARIANTS = {
    "llama": ("llama", {"tie_word_embeddings": True}),
    "llama-biases": ("llama", {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 1}),
    "llama-llama3": ("llama", {"rope_parameters": {"rope_type": "llama3", "rope_theta": 500.0, **_LLAMA3_ROPE}}),
    "llama-linear": ("llama", {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0}}),
    "llama-dynamic": ("llama", {"rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}}),
    "mistral": ("mistral", {"sliding_window": 20, "head_dim": 24}),
    "qwen2": ("qwen2", _WINDOW),
    "qwen2-yarn": ("qwen2", {"rope_parameters": {"rope_type": "yarn", "rope_theta": 1e4, **_YARN_ROPE}}),
    "qwen3": ("qwen3", {"head_dim": 32}),
}


def make_checkpoint(folder, variant="llama", dtype=torch.float32, max_shard_size="1GB", seed=0, **overrides):
    """Every weight is random, the norms and biases too, and large enough for a mistake to show."""
    family, fields = VARIANTS[variant]
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **_SMALL | fields | overrides))
    for name, parameter in model.named_parameters():
        torch.nn.init.normal_(parameter, mean="norm" in name, std=0.2)
    model.to(dtype).save_pretrained(folder, max_shard_size=max_shard_size)
    ascii_tokenizer().save(str(folder / "tokenizer.json"))
    return folder


def ascii_tokenizer():
    """Three special tokens, and then one for each printable character. The model has more rows than that."""
    characters = ["Ġ", *map(chr, range(33, 127))]
    vocabulary = {piece: token for token, piece in enumerate([*SPECIAL, *characters])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL)
    return tokenizer


def reference_model(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)


def reference_logits(model, tokens):
    return model(torch.tensor([tokens])).logits[0]


def reference_greedy(model, prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(reference_logits(model, tokens)[-1].argmax().item())
    return tokens[len(prompt) :]
