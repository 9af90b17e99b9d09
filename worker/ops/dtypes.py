"""The names of torch's types, for digests, messages and whatever else cannot hold a `torch.dtype`."""

import torch


def type_name(dtype: torch.dtype) -> str:
    """Its name as an attribute of `torch`, such as "bfloat16"."""
    return str(dtype).removeprefix("torch.")
