import pytest
import torch

from tokenyard.worker.engine.step import Chunk, Limits
from tokenyard.worker.kv_cache.manager import NewBlocks
from tokenyard.worker.ops import AttentionShape
from tokenyard.worker.ops.cpu import CpuOps
from tokenyard.worker.runner.input_batch import ChunkArrays, InputBatch


@pytest.fixture
def ops():
    ops = CpuOps(torch.float32)
    ops.lookahead = 1
    return ops


@pytest.fixture
def inputs(ops):
    limits = Limits(blocks=50, model_len=64, sequences=4, step_tokens=32, windows=(None, 16), window_blocks=20)
    return InputBatch(ops, limits, [ops.paged_attention(AttentionShape(1, 1, 8))] * 2, max_rows=32)


def test_each_token_gets_a_row_and_each_new_block_an_entry_in_its_groups_table(inputs):
    inputs.latest_tokens[2] = 9
    inputs.add_blocks([NewBlocks(2, 2, [[7], [17]]), NewBlocks(0, 0, [[3, 4], [13, 14]])])
    inputs.fill(ChunkArrays.of([Chunk(2, 32, 33, None, 1), Chunk(0, 14, 17, [5, 6, 7], 1)]), 5)
    tokens, groups = inputs.read(5)
    rows = torch.stack([tokens, groups[0].positions, groups[0].req_indices], dim=1)
    assert rows.tolist() == [[9, 32, 2], [5, 14, 0], [6, 15, 0], [7, 16, 0], [0, 0, 4]]
    assert [group.block_tables[[0, 2, 4]].tolist() for group in groups] == [
        [[3, 4, 0, 0], [0, 0, 7, 0], [50] * 4],
        [[13, 14, 0, 0], [0, 0, 17, 0], [20] * 4],
    ]


def test_the_next_step_leaves_an_upload_as_it_was(ops, inputs):
    """A CPU's upload shares the array's memory, so it shows what a copy that is still pending would read."""
    uploads = []
    ops.upload = lambda array: uploads.append(torch.from_numpy(array)) or uploads[-1]
    inputs.fill(ChunkArrays.of([Chunk(0, 0, 32, list(range(32)), 1)]), 32)
    expected = uploads[0].clone()
    inputs.fill(ChunkArrays.of([Chunk(1, 3, 4, [9], 1)]), 4)
    assert torch.equal(uploads[0], expected)
