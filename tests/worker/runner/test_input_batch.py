import pytest
import torch

from tokenyard.worker.engine.step import Chunk, Limits
from tokenyard.worker.ops.cpu import CpuOps
from tokenyard.worker.runner.input_batch import InputBatch


@pytest.fixture
def inputs():
    return InputBatch(
        CpuOps(torch.float32), Limits(blocks=50, model_len=64, sequences=4, step_tokens=32, cache_groups=2)
    )


def test_each_token_gets_a_row_and_each_new_block_an_entry_in_its_groups_table(inputs):
    inputs.fill([Chunk(2, 32, 33, None, [[7], [17]], 1), Chunk(0, 14, 17, [5, 6, 7], [[3, 4], [13, 14]], 1)])
    assert inputs.upload(5).T.tolist() == [
        [0, False, 32, 2, 7, 17],
        [5, True, 14, 0, 3, 13],
        [6, True, 15, 0, 3, 13],
        [7, True, 16, 0, 4, 14],
        [0, True, 0, 4, 50, 50],
    ]
    assert [table[[0, 2, 4]].tolist() for table in inputs.block_tables] == [
        [[0, 4, 0, 0], [0, 0, 7, 0], [50] * 4],
        [[0, 14, 0, 0], [0, 0, 17, 0], [50] * 4],
    ]


def test_the_next_step_leaves_an_upload_as_it_was(inputs):
    """A CPU's upload shares the array's memory, so it shows what a copy that is still pending would read."""
    inputs.fill([Chunk(0, 0, 32, list(range(32)), [[1, 2], [3, 4]], 1)])
    uploaded = inputs.upload(32)
    expected = uploaded.clone()
    inputs.fill([Chunk(1, 3, 4, [9], [[5], [6]], 1)])
    inputs.upload(4)
    assert torch.equal(uploaded, expected)
