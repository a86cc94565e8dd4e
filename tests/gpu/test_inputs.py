from dataclasses import replace

import numpy as np
import pytest
import torch

from serve_app.backends.torch import inputs as module
from serve_app.backends.torch.inputs import StepInputs
from serve_app.backends.torch.ranks import Ranks
from serve_app.engine.batch import Batch, Chunk
from tests.gpu.hardware import DEVICE
from tests.support.models import job


@pytest.fixture
def inputs():
    return StepInputs(DEVICE, 64, 3, 8, True, Ranks())


def decoding(position, blocks, token=0):
    return Chunk([token], position, blocks, 1, job([0]), window_blocks=[b + 50 for b in blocks])


def admitted(chunk, row, admission):
    batch = Batch.pack([chunk])
    return replace(batch, table_rows=np.int32([row]), admissions=np.int64([admission]))


def test_only_new_entries_are_uploaded_until_a_row_changes_hands(inputs, monkeypatch):
    counts = []
    upload = module.upload_together

    def counting(arrays, device):
        counts.append(len(arrays[1]) // 2)
        return upload(arrays, device)

    monkeypatch.setattr(module, "upload_together", counting)
    steps = [
        (admitted(decoding(46, [7, 8, 9]), 2, 100), [7, 8, 9]),
        (admitted(decoding(47, [7, 8, 9]), 2, 100), [7, 8, 9]),
        (admitted(decoding(48, [7, 8, 9, 4]), 2, 100), [7, 8, 9, 4]),
        (admitted(decoding(20, [1, 2]), 2, 101), [1, 2]),
    ]
    for batch, table in steps:
        inputs.send(batch, batch.tokens)
        assert inputs.tables[2, : len(table)].tolist() == table
        assert (inputs.window_tables[2, : len(table)] - 50).tolist() == table
    assert counts == [3, 0, 1, 2]


def test_a_probe_borrows_a_row_and_its_owner_gets_it_back(inputs):
    running = admitted(decoding(20, [1, 2]), 0, 100)
    probes = [Batch.pack([decoding(3, [block])]) for block in (5, 6)]
    for batch in (running, *probes, running):
        inputs.send(batch, batch.tokens)
        assert inputs.tables[0, 0] == batch.block_tables[0, 0]


def test_unread_tokens_come_from_the_step_before(inputs):
    batch = Batch.pack([decoding(0, [0], token) for token in (~2, 11, ~0)])
    sampled = torch.tensor([-1, 21, 22], dtype=torch.int32, device=DEVICE)
    inputs.send(replace(batch, sampled=sampled), np.int32([*batch.tokens, 99]))
    assert inputs.numbers[:4].tolist() == [22, 11, 0, 99]
