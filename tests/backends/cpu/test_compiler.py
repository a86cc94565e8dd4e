"""Forward passes of other shapes than Llama's, on the same kernel."""

import numpy as np
from numba.core import event

from serve_app.engine.batch import Batch, Chunk
from serve_app.kernels.cpu.instructions import Opcode
from serve_app.models import registry
from serve_app.models.llama import Llama
from serve_app.models.ops import Activation
from tests.support.models import engine_for, job, logits_in_chunks, tiny_model

TOKENS = list(range(10, 50))
ODD_SIZES = {"hidden_size": 60, "intermediate_size": 77, "head_dim": 20}


class ParallelResidual(Llama):
    """Attention and the MLP read the same norm, so three values are alive at once."""

    def forward(self, ops):
        x, residual = ops.embed(self.embedding), None
        for layer in self.layers:
            normed, residual = ops.add_norm(x, residual, layer.input_norm)
            gate_up = ops.linear(normed, layer.mlp.gate_up_proj)
            attended = ops.attention(ops.linear(normed, layer.qkv_proj), layer.attention)
            mlp = ops.linear(ops.activate(gate_up, Activation.SWIGLU), layer.mlp.down_proj)
            x = ops.linear(attended, layer.o_proj)
            _, residual = ops.add_norm(mlp, residual, layer.post_attention_norm)
        return ops.add_norm(x, residual, self.norm)[0]


def test_a_new_family_compiles_nothing_and_agrees_with_torch(tmp_path, monkeypatch):
    tiny_model(tmp_path, num_hidden_layers=3, **ODD_SIZES)
    as_llama = logits_in_chunks(engine_for(tmp_path).runner, TOKENS)
    monkeypatch.setitem(registry.FAMILIES, "llama", ParallelResidual)
    with event.install_recorder("numba:compiler_lock") as compiler_uses:
        runner = engine_for(tmp_path).runner
        got = logits_in_chunks(runner, TOKENS, [30, 1, 9])
    want = logits_in_chunks(engine_for(tmp_path, runner="fused-gpu").runner, TOKENS)
    assert not compiler_uses.buffer
    assert not np.allclose(got, as_llama, atol=0.1)
    np.testing.assert_allclose(got, want, atol=1e-4)
    last_two = Batch.pack([Chunk(TOKENS, 0, [0, 1, 2], 2, job(TOKENS))])
    assert np.array_equal(runner.forward(last_two), got[-2:])


def test_a_deeper_model_needs_no_more_scratch_and_ten_stages_a_layer(tmp_path):
    backends = []
    for layers in (3, 7):
        tiny_model(tmp_path / str(layers), num_hidden_layers=layers)
        backends.append(engine_for(tmp_path / str(layers)).runner.backend)
    shallow, deep = backends
    assert deep.scratch.values.shape == shallow.scratch.values.shape
    assert len(deep.program.instructions) - len(shallow.program.instructions) == 4 * 10


def test_after_the_last_attention_only_the_rows_that_need_logits_are_computed(tmp_path):
    tiny_model(tmp_path)
    instructions = engine_for(tmp_path).runner.backend.program.instructions
    last_attention = np.flatnonzero(instructions["opcode"] == Opcode.ATTEND)[-1]
    gathered = np.flatnonzero(instructions["gathered"]).tolist()
    assert gathered == list(range(last_attention + 1, len(instructions)))


def test_one_requests_nan_never_reaches_another(tmp_path):
    model = tiny_model(tmp_path, **ODD_SIZES)
    model.model.embed_tokens.weight.data[5] = np.inf
    model.save_pretrained(tmp_path)
    runner = engine_for(tmp_path).runner
    before = logits_in_chunks(runner, TOKENS)
    with np.errstate(all="ignore"):
        assert np.isnan(logits_in_chunks(runner, [5] * 50)).all()
    assert np.array_equal(logits_in_chunks(runner, TOKENS), before)
