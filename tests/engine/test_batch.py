import pytest

from serve_app.engine.batch import NO_ADAPTER, Batch, Chunk
from tests.support.models import job


@pytest.fixture
def batch():
    chunks = [
        Chunk([7], 5, [3, 1], 1, job([1, 2], adapter="b"), sequence_id=40),
        Chunk([4, 5, 6, 7, 8], 0, [2, 6, 9], 0, job([1] * 11), sequence_id=41),
        Chunk([1, 2, 3], 2, [0, 8], 2, job([1] * 5, adapter="a"), sequence_id=17),
    ]
    return Batch.pack(chunks, ["a", "b"])


def test_chunks_lie_end_to_end(batch):
    assert batch.tokens.tolist() == [7, 4, 5, 6, 7, 8, 1, 2, 3]
    assert batch.positions.tolist() == [5, 0, 1, 2, 3, 4, 2, 3, 4]
    assert batch.logit_rows.tolist() == [0, 7, 8]
    assert batch.row_ranges == [range(0, 1), range(1, 6), range(6, 9)]
    assert batch.sequence_ids.tolist() == [40, 41, 17]
    assert batch.prompt_lengths.tolist() == [2, 11, 5]


def test_a_row_is_cached_in_its_own_sequences_block(batch):
    assert batch.slots(4).tolist() == [5, 8, 9, 10, 11, 24, 2, 3, 32]


def test_a_run_never_spans_two_sequences(batch):
    assert batch.runs(2).tolist() == [[0, 1], [1, 2], [3, 2], [5, 1], [6, 2], [8, 1]]


def test_rows_know_their_adapter(batch):
    assert batch.adapters.tolist() == [1, NO_ADAPTER, 0]
    by_adapter = {adapter: rows.tolist() for adapter, rows in batch.rows_by_adapter().items()}
    assert by_adapter == {0: [6, 7, 8], 1: [0]}
