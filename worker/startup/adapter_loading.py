"""Makes one rank's slots for adapters."""

import logging
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

from ...protocol.adapter import Adapter, AdapterId
from ...protocol.errors import SetupError
from ...protocol.peft import values_digest
from ..machine import format_bytes
from ..models.checkpoint import Checkpoint
from ..models.decoder import Decoder
from ..models.formats.matrix import StoredMatrix
from ..models.tensor_parallel import Split
from ..ops import Ops
from ..runner.adapter_pool import AdapterPool, slot_bytes
from ..settings import EngineSettings
from .adapter_sizing import fitted_slots, host_adapters, max_lora_rank
from .model_source import ModelSource
from .native_sizing import least_of_ranks

log = logging.getLogger(__name__)

_DIGESTED_ROWS = 4096  # of a table at a time


def make_adapter_pool(settings: EngineSettings, model: Decoder) -> AdapterPool | None:
    """This rank's adapter slots, or None if adapters are off. Call it before the KV cache takes the rest of memory."""
    if settings.adapter_store is None:
        return None
    max_rank = max_lora_rank(settings)
    size = slot_bytes(model, max_rank)
    slots = least_of_ranks(model, fitted_slots(settings, size, model.ops.free_bytes()))
    log.info("There are slots for %d adapters of rank up to %d, in %s.", slots, max_rank, format_bytes(slots * size))
    read = partial(_read_checked, Path(settings.adapter_store), cache(partial(_table_digest, settings, model.ops)))
    return AdapterPool(model, slots, max_rank, read, host_adapters(settings, slots))


def _read_checked(store: Path, table_digest: Callable[[str], str], wanted: AdapterId) -> Adapter:
    """Reads an adapter, and refuses one that comes with an embedding or output layer other than the model's.

    peft would use such a copy in place of the model's own. Here it is left out, which is right only if they are equal.
    """
    adapter = Adapter.from_store(store, wanted)
    for module in adapter.modules:
        if module.base_digest and module.base_digest != table_digest(module.name):
            raise SetupError(
                f"The adapter comes with a whole {module.name} that differs from the model's. If that was not trained, "
                "save the adapter with save_embedding_layers=False. Otherwise merge it, and serve the result."
            )
    return adapter


def _table_digest(settings: EngineSettings, ops: Ops, module: str) -> str:
    """The `values_digest` of `embed_tokens` or `lm_head`, which it reads from the checkpoint again."""
    source = ModelSource.read(settings, Checkpoint(Path(settings.folder)))
    config, size = source.config, source.config.vocab_size
    name = config.head_name if module == "lm_head" and not config.tied else f"{config.prefix}embed_tokens"
    slabs = (Split(size, slice(first, min(first + _DIGESTED_ROWS, size))) for first in range(0, size, _DIGESTED_ROWS))
    matrices = (
        StoredMatrix(source.checkpoint, f"{name}.weight", rows, Split.whole(config.hidden_size)) for rows in slabs
    )
    return values_digest(source.weights(ops).read_floats(each).float().numpy() for each in matrices)
