"""Quantises a small checkpoint in each format, and writes its dequantised twin with no code of Tokenyard's.

A writer takes matrices by name. It returns the tensors that replace them, what those stand for, and the config.
"""

import json
import shutil
import tempfile
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from compressed_tensors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams
from safetensors.torch import load_file
from transformers import FineGrainedFP8Config, Mxfp4Config
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.worker.checkpoints import edit_config, edit_tensors

SIZES = {"hidden_size": 128, "intermediate_size": 384}
"""Two ranks cut a group of 128 in half, and the keys fill half of a block of 128 outputs."""


def is_projection(name):
    return name.endswith(("_proj.weight", "w1.weight", "w2.weight", "w3.weight"))


def quantize_checkpoint(source, folder, writer, chosen=is_projection):
    """Returns two new folders within `folder`: the quantised checkpoint, and its twin."""
    tensors = load_file(source / "model.safetensors")
    kept = {name: tensor for name, tensor in tensors.items() if not chosen(name)}
    stored, meant, config = writer({name: tensor for name, tensor in tensors.items() if name not in kept})
    quantized, twin = (shutil.copytree(source, folder / name) for name in ("quantized", "twin"))
    for copy, new in (quantized, stored), (twin, meant):
        edit_tensors(copy, lambda _, new=new: kept | {name: each.contiguous().clone() for name, each in new.items()})
    edit_config(quantized, quantization_config=config)
    return quantized, twin


def edit_quantization(folder, **changes):
    config = json.loads((folder / "config.json").read_text())
    edit_config(folder, quantization_config=config["quantization_config"] | changes)


def scheme(preset, targets=("Linear",), **weights):
    made = preset_name_to_scheme(preset, list(targets))
    made.weights = type(made.weights)(**made.weights.model_dump() | weights)
    return made


def compressed_tensors(matrices, schemes):
    """The library compresses and decompresses a tree of modules that has the checkpoint's names."""
    tree = torch.nn.Module()
    for name, weight in matrices.items():
        parent, (*path, last, _) = tree, name.split(".")
        for step in path:
            parent = parent._modules.setdefault(step, torch.nn.Module())
        parent.add_module(last, torch.nn.Linear(*weight.shape[::-1], bias=False, dtype=weight.dtype))
    tree.requires_grad_(False).load_state_dict(matrices)
    groups = {f"group_{number}": each.model_copy(deep=True) for number, each in enumerate(schemes)}
    apply_quantization_config(tree, QuantizationConfig(config_groups=groups))
    for module in tree.modules():
        if hasattr(module, "weight_scale"):
            _calibrate(module)
    compressor = ModelCompressor.from_pretrained_model(tree)
    compressor.compress_model(tree)
    stored = {name: tensor.clone() for name, tensor in tree.state_dict().items()}
    with tempfile.TemporaryDirectory() as folder:
        compressor.update_config(folder)
        config = json.loads(Path(folder, "config.json").read_text())["quantization_config"]
    compressor.decompress_model(tree)
    return stored, {name: tree.state_dict()[name] for name in matrices}, config


def _calibrate(module):
    """Gives each block the scale of its own extremes, as llm-compressor's simplest observer does."""
    numbers, weight = module.quantization_scheme.weights, module.weight
    height = {"tensor": len(weight), "block": (numbers.block_structure or [0])[0]}.get(numbers.strategy, 1)
    width = numbers.group_size or (numbers.block_structure or weight.shape)[1]
    pool = partial(torch.nn.functional.max_pool2d, kernel_size=(height, width), ceil_mode=True)
    scale, zero_point = calculate_qparams(-pool(-weight[None])[0], pool(weight[None])[0], numbers)
    module.weight_scale.data = scale.reshape(module.weight_scale.shape)
    if not numbers.symmetric:
        module.weight_zero_point.data = zero_point.reshape(module.weight_scale.shape)
    if hasattr(module, "input_scale"):
        module.input_scale.fill_(0.1)


def transformers_fp8(matrices, block):
    """transformers' own quantiser and dequantiser. They take stacked experts too, but only whole blocks."""
    quantizer = SimpleNamespace(quantization_config=FineGrainedFP8Config(weight_block_size=block))
    stored = Fp8Quantize(quantizer).convert(matrices)
    dequantize = Fp8Dequantize(quantizer)._dequantize_one
    meant = {name: dequantize(stored[name], stored[f"{name}_scale_inv"], torch.float32) for name in matrices}
    return stored, meant, json.loads(quantizer.quantization_config.to_json_string(use_diff=False))


def static_fp8(matrices, per_channel):
    """As AutoFP8 and vLLM store it."""
    stored, meant = {}, {}
    for name, weight in matrices.items():
        scale = (weight.abs().amax(1, keepdim=True) if per_channel else weight.abs().max()) / 448
        stored[name], stored[f"{name}_scale"] = (weight / scale).to(torch.float8_e4m3fn), scale
        stored[name.removesuffix("weight") + "input_scale"] = torch.tensor(0.1)
        meant[name] = stored[name].float() * scale
    return stored, meant, {"quant_method": "fp8", "activation_scheme": "static", "ignored_layers": ["lm_head"]}


def mxfp4(matrices):
    """Random codes in place of gpt-oss's experts, which transformers dequantises."""
    stored, meant, generator = {}, {}, torch.Generator().manual_seed(0)
    for name, weight in matrices.items():
        experts, inputs, outputs = weight.shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), generator=generator).byte()
        scales = torch.randint(120, 125, blocks.shape[:-1], generator=generator).byte()
        stored |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        meant[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    return stored, meant, json.loads(json.dumps(Mxfp4Config(["model.layers.*.self_attn", "lm_head"]).to_dict()))


def round_in_groups(weight, groups, bits=4, symmetric=False):
    """Returns levels [outputs, inputs], and zero points and scales [outputs, groups]. `groups` has each input's."""
    columns = [weight[:, groups == group] for group in range(groups.max() + 1)]
    high, low = (torch.stack([extreme(each, 1) for each in columns], 1) for extreme in (torch.amax, torch.amin))
    top = 2**bits - 1
    scales = ((2 * torch.maximum(high, -low) if symmetric else high - low) / top).half()
    zeros = torch.full(scales.shape, (top + 1) // 2) if symmetric else (-low / scales).round().clamp(0, top).long()
    return ((weight / scales[:, groups]).round() + zeros[:, groups]).clamp(0, top).long(), zeros, scales


def pack_words(numbers, bits=4, order=None):
    """Packs along the last axis. `order` has the number that goes in each place of a word, from the lowest."""
    places = numbers.numpy().astype(np.uint32).reshape(len(numbers), -1, 32 // bits)[:, :, order or slice(None)]
    shifted = places << np.arange(0, 32, bits, dtype=np.uint32)
    return torch.from_numpy(np.bitwise_or.reduce(shifted, axis=2).view(np.int32))


def awq_tensors(levels, zeros, scales):
    pack = partial(pack_words, order=[0, 2, 4, 6, 1, 3, 5, 7])
    return {"qweight": pack(levels.T), "qzeros": pack(zeros.T), "scales": scales.T}


def gptq_tensors(levels, zeros, scales, groups, bits=4, version="gptq"):
    ones = pack_words(torch.ones_like(zeros.T), bits) * (version == "gptq")
    words = {"qweight": pack_words(levels, bits).T, "qzeros": pack_words(zeros.T, bits) - ones}
    return words | {"scales": scales.T, "g_idx": groups.int()}


def awq(matrices, group_size=128):
    stored, meant = {}, {}
    for name, weight in matrices.items():
        groups = torch.arange(weight.shape[1]) // group_size
        levels, zeros, scales = round_in_groups(weight, groups)
        stored |= {name.removesuffix("weight") + key: each for key, each in awq_tensors(levels, zeros, scales).items()}
        meant[name] = (levels - zeros[:, groups]) * scales[:, groups].float()
    return stored, meant, {"quant_method": "awq", "bits": 4, "group_size": group_size, "version": "gemm"}


def gptq(matrices, bits=4, group_size=128, sym=True, desc_act=False, checkpoint_format="gptq", seed_of=len):
    """In act-order, matrices whose names have the same `seed_of` share an order."""
    stored, meant = {}, {}
    for name, weight in matrices.items():
        inputs, generator = weight.shape[1], torch.Generator().manual_seed(seed_of(name))
        order = torch.randperm(inputs, generator=generator) if desc_act else torch.arange(inputs)
        groups = order // (inputs if group_size == -1 else group_size)
        levels, zeros, scales = round_in_groups(weight, groups, bits, sym)
        tensors = gptq_tensors(levels, zeros, scales, groups, bits, checkpoint_format)
        stored |= {name.removesuffix("weight") + key: each for key, each in tensors.items()}
        meant[name] = (levels - zeros[:, groups]) * scales[:, groups].float()
    config = {"bits": bits, "group_size": group_size, "sym": sym, "desc_act": desc_act}
    return stored, meant, config | {"quant_method": "gptq", "checkpoint_format": checkpoint_format}


def dynamic_gptq(matrices):
    """The values have 8 bits, and the keys are left alone."""
    wide, wide_meant, _ = gptq({name: each for name, each in matrices.items() if "v_proj" in name}, 8, 64)
    plain = {name: each for name, each in matrices.items() if "k_proj" in name}
    stored, meant, config = gptq({name: each for name, each in matrices.items() if name not in plain | wide_meant})
    dynamic = {r"-:.*\.k_proj": {}, r"+:.*\.v_proj": {"bits": 8, "group_size": 64}}
    return stored | wide | plain, meant | wide_meant | plain, config | {"dynamic": dynamic}


def compressed_tensors_in_act_order(matrices):
    """As releases before 0.21 wrote it: the columns in their own order, and each one's group in `weight_g_idx`."""
    generator = torch.Generator().manual_seed(0)
    orders = {size: torch.randperm(size, generator=generator) for size in {each.shape[1] for each in matrices.values()}}
    stored, meant, config = compressed_tensors(matrices, [scheme("W4A16", group_size=32)])
    for name, weight in matrices.items():
        order, scales = orders[weight.shape[1]], stored[f"{name}_scale"].repeat_interleave(32, 1)
        stored[f"{name}_packed"] = pack_words((meant[name] / scales).round().long()[:, order] + 8)
        stored[f"{name}_g_idx"], meant[name] = (order // 32).int(), meant[name][:, order]
    config["config_groups"]["group_0"]["weights"]["actorder"] = "group"
    return stored, meant, config


_MIXED = [scheme("FP8_DYNAMIC", ["re:.*(q|up)_proj$"]), scheme("W4A16"), scheme("W8A8", ["model.layers.0.mlp.up_proj"])]

WRITERS = {
    **{
        f"compressed-tensors {preset}": partial(compressed_tensors, schemes=[scheme(preset)])
        for preset in ("FP8", "FP8_DYNAMIC", "FP8_BLOCK", "W8A8", "W8A16", "W4A16", "W4A16_ASYM")
    },
    "compressed-tensors mixed": partial(compressed_tensors, schemes=_MIXED),
    "fp8 blocks": partial(transformers_fp8, block=(64, 64)),
    "fp8 tensors": partial(transformers_fp8, block=None),
    "fp8 static tensors": partial(static_fp8, per_channel=False),
    "fp8 static channels": partial(static_fp8, per_channel=True),
    "awq": awq,
    "gptq": gptq,
    "gptq with zero points": partial(gptq, sym=False, group_size=32),
    "gptq v2 channels": partial(gptq, sym=False, group_size=-1, checkpoint_format="gptq_v2"),
    "gptq 8 bits": partial(gptq, bits=8),
    "gptq dynamic": dynamic_gptq,
}

ACT_ORDER_WRITERS = {
    "gptq act-order": partial(gptq, group_size=32, sym=False, desc_act=True),  # the gate's differs from the up's
    "gptq 8 bits act-order": partial(gptq, bits=8, group_size=64, desc_act=True),
    "compressed-tensors act-order": compressed_tensors_in_act_order,
}
