"""Writes `libraries.safetensors`: small layers that AutoAWQ 0.2.7 and AutoGPTQ 0.7.1 have packed, and unpacked.

Neither imports with today's transformers, so only their linear layers are loaded, from a folder of their own:

    pip install --no-deps --target /tmp/libraries autoawq==0.2.7.post3 auto-gptq==0.7.1
    python -m tests.worker.models.formats.record_libraries /tmp/libraries
"""

import importlib
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace

import torch
import transformers.pytorch_utils  # noqa: F401, AutoGPTQ uses it without importing it
from safetensors.torch import save_file

from tests.worker.models.formats.writers import round_in_groups

RECORDED = Path(__file__).with_name("libraries.safetensors")
OUTPUTS, INPUTS, GROUP = 32, 64, 32
CONFIGS = {
    "awq": {"quant_method": "awq"},
    "gptq": {"quant_method": "gptq", "bits": 4, "sym": True},
    "gptq_act_order": {"quant_method": "gptq", "bits": 4, "sym": False, "desc_act": True},
    "gptq_8_bits": {"quant_method": "gptq", "bits": 8, "sym": True},
}


def import_alone(folder, name):
    """Imports a module without running the `__init__.py` of any package above it."""
    parts = name.split(".")
    for end in range(1, len(parts)):
        package = sys.modules.setdefault(".".join(parts[:end]), ModuleType(parts[end - 1]))
        package.__path__ = [str(folder.joinpath(*parts[:end]))]
    return importlib.import_module(name)


def packed_layer(folder, config):
    """The library's layer, and the weights [inputs, outputs] that the library makes of it."""
    bits, linear = config.get("bits", 4), torch.nn.Linear(INPUTS, OUTPUTS, bias=False).requires_grad_(False)
    groups = (torch.randperm(INPUTS) if config.get("desc_act") else torch.arange(INPUTS)) // GROUP
    levels, zeros, scales = round_in_groups(linear.weight, groups, bits, config.get("sym", False))
    linear.weight.copy_((levels - zeros[:, groups]) * scales[:, groups].float())
    if config["quant_method"] == "awq":
        sys.modules["awq.utils.utils"] = SimpleNamespace(get_best_device=lambda: "cpu")  # it would import accelerate
        gemm = import_alone(folder, "awq.modules.linear.gemm")
        layer = gemm.WQLinear_GEMM.from_linear(linear, 4, GROUP, scales=scales.T.float(), zeros=zeros.T.float())
        return layer, gemm.dequantize_gemm(layer.qweight, layer.qzeros, layer.scales, 4, GROUP)
    gptq = import_alone(folder, "auto_gptq.nn_modules.qlinear.qlinear_cuda")
    layer = gptq.QuantLinear(bits, GROUP, INPUTS, OUTPUTS, bias=False)
    layer.pack(linear.half(), scales, zeros.float(), groups.int())
    return layer, layer(torch.eye(INPUTS).half())


if __name__ == "__main__":
    torch.manual_seed(0)
    tensors = {}
    for name, config in CONFIGS.items():
        layer, product = packed_layer(Path(sys.argv[1]), config)
        tensors |= {f"{name}.{key}": tensor.contiguous() for key, tensor in layer.state_dict().items()}
        tensors[f"{name}.product_with_identity"] = product.contiguous()
    save_file(tensors, RECORDED)
