"""One rank's share of the adapters: the slots on the device, and those that are kept ready in host memory."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...protocol.adapter import Adapter, AdapterId, Factors, LoraSupport
from ...protocol.errors import SetupError
from ..models.decoder import Decoder
from ..models.lora_sites import LoraPart
from ..ops.lora import RANK_BLOCK, pack_part, padded_rank, part_numbers

_DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


class _HostAdapter(NamedTuple):
    """This rank's share of an adapter in host memory, ready to copy into a slot. `ops.lora` describes the layout."""

    numbers: Tensor
    places: Tensor  # [parts, 2]


def slot_bytes(model: Decoder, max_rank: int) -> int:
    block = model.ops.encode_lora_factors(torch.zeros(RANK_BLOCK, dtype=model.ops.dtype))
    return _slot_numbers(model, max_rank) // RANK_BLOCK * block.nbytes


def _slot_numbers(model: Decoder, max_rank: int) -> int:
    """The size of a slot: that of an adapter which has this rank at every module."""
    return sum(part_numbers(part.num_inputs, part.num_outputs, max_rank) for part in model.lora_sites.parts)


class AdapterPool:
    """The tensors of the slots, which never move. The scheduler's `AdapterSlots` decides what they hold."""

    def __init__(
        self, model: Decoder, slots: int, max_rank: int, read: Callable[[AdapterId], Adapter], host_adapters: int = 0
    ) -> None:
        self._ops, self._sites, self._read = model.ops, model.lora_sites, read
        self.support = LoraSupport.of(slots, max_rank, self._sites.shapes)
        self.max_rank = padded_rank(max_rank)
        self.factors = model.ops.empty_lora_factors(slots, _slot_numbers(model, max_rank))
        self.places = torch.zeros(len(self._sites.parts), slots, 2, dtype=torch.int32, device=model.ops.device)
        self._on_host = functools.lru_cache(host_adapters)(self._prepare)

    @torch.inference_mode()
    def load(self, slot: int, adapter: AdapterId) -> None:
        """Copies this rank's share of an adapter into a slot, while steps run. None of them may be using the slot."""
        numbers, places = self._on_host(adapter)
        with self._ops.copy_stream():
            self.factors[slot, : len(numbers)].copy_(numbers)
            self.places[:, slot].copy_(places)

    def _prepare(self, wanted: AdapterId) -> _HostAdapter:
        adapter = self._read(wanted)
        if problem := self.support.problem_with(adapter.modules):
            raise SetupError(problem)
        by_module = {each.module.name: each for each in adapter.factors() if each.module.rank}
        parts = [(part, by_module.get(part.module)) for part in self._sites.parts]
        ranks = [own.module.rank if own else 0 for _, own in parts]
        sizes = [
            part_numbers(part.num_inputs, part.num_outputs, rank) for (part, _), rank in zip(parts, ranks, strict=True)
        ]
        numbers = torch.empty(sum(sizes), dtype=self._ops.dtype)
        places = []
        for (part, own), rank, target in zip(parts, ranks, torch.split(numbers, sizes), strict=True):
            places.append([target.storage_offset() // RANK_BLOCK, padded_rank(rank) // RANK_BLOCK])
            if own:
                pack_part(target, *_share(own, part))
        if numbers.dtype == torch.float16 and not numbers.isfinite().all():
            raise SetupError("The adapter's weights overflow float16. Serve the model with another --dtype.")
        return _HostAdapter(self._ops.encode_lora_factors(numbers), torch.tensor(places, dtype=torch.int32))


def _share(factors: Factors, part: LoraPart) -> tuple[Tensor, Tensor]:
    """The columns of A and the rows of B that a part has. B is scaled."""
    module, dtype = factors.module, _DTYPES[factors.module.dtype]
    a = torch.frombuffer(bytearray(factors.a), dtype=dtype).view(module.rank, -1)[:, part.inputs]
    whole_b = torch.frombuffer(bytearray(factors.b), dtype=dtype).view(-1, module.rank)
    b = torch.cat([whole_b[rows] for rows in part.outputs]).float().mul_(module.scale)
    if (a.shape[1], len(b)) == (part.num_inputs, part.num_outputs):
        return a, b
    # The last rank's share of the vocabulary is padded.
    return F.pad(a, (0, part.num_inputs - a.shape[1])), F.pad(b, (0, 0, 0, part.num_outputs - len(b)))
