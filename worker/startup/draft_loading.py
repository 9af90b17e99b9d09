"""Makes a worker's source of draft tokens. For a draft model, that loads its weights and sizes its KV cache."""

import logging

from ...protocol.blocks import BLOCK_SIZE
from ..engine.step import Limits
from ..machine import MemoryShortage, format_bytes
from ..memory import fitting_in_memory
from ..models.decoder import Decoder
from ..models.tensor_parallel import TPGroup
from ..ops import Ops
from ..runner.draft_model import SCORED_TOKENS, DraftModel
from ..runner.draft_proposer import DraftModelProposer
from ..runner.kv_cache import cache_groups, state_group, with_groups
from ..settings import EngineSettings
from .draft_source import naming_the_draft_model, read_draft_source

log = logging.getLogger(__name__)

ASKED_DRAFTS = 7
"""The most drafts in a step, where a proposer is asked for on a device whose default is none."""

_FREE_PARTS = 16  # the draft model's KV takes at most one of this many parts of the free memory
_STEP_TOKENS = 512  # so that reading a long prompt never holds a step up for long


def most_drafts(settings: EngineSettings, ops: Ops) -> int:
    """See `Limits.drafts`."""
    if settings.speculate is not None:
        return settings.speculate
    return ops.default_drafts or (ASKED_DRAFTS if settings.draft_folder or settings.draft_ngrams else 0)


def load_draft_proposer(settings: EngineSettings, ops: Ops, context: int, vocab_size: int) -> DraftModelProposer:
    """Loads all of the draft model onto this rank, for a served model with this context and vocabulary.

    Call it before the served model's cache is sized, which then has what is left.
    """
    source, drafts = read_draft_source(settings), most_drafts(settings, ops)
    with naming_the_draft_model(), fitting_in_memory(source.weights(ops).nbytes, ops.free_bytes(), ops.device):
        model = source.build(ops, TPGroup())
        source.checkpoint.report_unread()
        limits = _fitted_limits(settings, model, min(context, model.config.max_positions), drafts)
        proposer = DraftModelProposer(DraftModel(model, limits, vocab_size, settings.prefix_caching), drafts)
        proposer.warm_up()
    return proposer


def _fitted_limits(settings: EngineSettings, model: Decoder, context: int, drafts: int) -> Limits:
    """There is room for a context for each sequence that could have a draft in one step, if memory allows."""
    sequences = min((drafts + 1) // 2, settings.max_num_seqs or model.ops.default_sequences)
    slots, states = sequences + drafts, state_group(model)  # a recurrent state for each sequence, and for each guess
    state_bytes = slots * states.slot_bytes if states else 0
    block_bytes, free_bytes = sum(group.block_bytes for group in cache_groups(model)), model.ops.free_bytes()
    if (least_bytes := state_bytes + _FREE_PARTS * block_bytes) > free_bytes:
        raise MemoryShortage(
            f"Its cache needs {format_bytes(least_bytes)} to be free beside the weights, and "
            f"{format_bytes(free_bytes)} is. Use a smaller one, or a lower --speculate.",
            least_bytes - free_bytes,
        )
    budget_bytes = min((free_bytes - state_bytes) // _FREE_PARTS, settings.kv_cache_memory_bytes or free_bytes)
    blocks = min(max(budget_bytes // block_bytes, 1), sequences * -(-context // BLOCK_SIZE))
    context = min(context, blocks * BLOCK_SIZE)
    log.info(
        "The draft model's cache holds %d tokens in %s, and it drafts for sequences of up to %d.",
        blocks * BLOCK_SIZE,
        format_bytes(blocks * block_bytes + state_bytes),
        context,
    )
    step_tokens = max(_STEP_TOKENS, sequences * SCORED_TOKENS)
    return with_groups(Limits(blocks, context, sequences, step_tokens, state_slots=slots), model)
