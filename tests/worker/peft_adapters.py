"""Random adapters that peft itself makes and saves."""

import re
import warnings

import peft
import torch

NOT_ADAPTED = re.compile(r"kv_b_proj|router|vision|visual|audio|projector|connector")


def save_with_peft(folder, model, seed=0, dtype=torch.float32, trains_towers=True, **options):
    """Returns peft's model. By default it adapts every linear layer and table of the language model that we can."""
    kinds = torch.nn.Linear, torch.nn.Embedding
    names = [name for name, each in model.named_modules() if isinstance(each, kinds) and not NOT_ADAPTED.search(name)]
    options = {"r": 4, "lora_alpha": 6, "target_modules": names} | options
    with warnings.catch_warnings(action="ignore"):  # that a tied table cannot be merged
        adapted = peft.get_peft_model(model, peft.LoraConfig(**options)).eval().requires_grad_(False)
    torch.manual_seed(seed)
    for name, parameter in adapted.named_parameters():
        if "lora_" in name and (trains_towers or not NOT_ADAPTED.search(name)):
            parameter.data = (0.1 * torch.randn_like(parameter)).to(dtype)
    with warnings.catch_warnings(action="ignore"):  # that it saves the tables too
        adapted.save_pretrained(folder)
    return adapted.float()
