"""Writes adapters in peft's format without torch, for tests that need no model behind them."""

import json

import numpy as np
from safetensors.numpy import save_file

from tokenyard.protocol.peft import CONFIG_FILE, WEIGHTS_FILE, read_adapter

ONE_MODULE = {"model.layers.0.self_attn.q_proj": (8, 8)}


def write_adapter(folder, seed=0, shapes=ONE_MODULE, tensors=None, **config):
    """A random adapter of the modules in `shapes`, each (outputs, inputs). `tensors` are added, or replace its own."""
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 8} | config
    rng, own = np.random.default_rng(seed), {}
    for name, (outputs, inputs) in shapes.items():
        own[f"base_model.model.{name}.lora_A.weight"] = rng.normal(0, inputs**-0.5, (config["r"], inputs))
        own[f"base_model.model.{name}.lora_B.weight"] = rng.normal(0, 0.1, (outputs, config["r"]))
    folder.mkdir(parents=True, exist_ok=True)
    save_file({key: each.astype(np.float32) for key, each in own.items()} | (tensors or {}), folder / WEIGHTS_FILE)
    (folder / CONFIG_FILE).write_text(json.dumps(config))
    return folder


def store_adapter(store, folder):
    """Puts the folder's adapter into a worker's store, and returns its id."""
    adapter = read_adapter(folder)
    store.mkdir(exist_ok=True)
    (store / adapter.id).write_bytes(adapter.packed)
    return adapter.id
