from serve_app.engine.cache_spec import NO_WINDOW, AttentionShape, CacheSpec

LLAMA_8B = AttentionShape(heads=32, kv_heads=8, head_dim=128)


def test_layers_are_grouped_by_their_window():
    spec = CacheSpec.paged((LLAMA_8B, window) for window in [512, 512, NO_WINDOW, 512])
    groups = [(group.layers, group.window) for group in spec.groups]
    assert groups == [((0, 1, 3), 512), ((2,), NO_WINDOW)]
    assert (spec.layer_count, spec.shapes) == (4, [LLAMA_8B] * 4)


def test_llama_8b_takes_128_kib_a_token_in_16_bits():
    spec = CacheSpec.paged([(LLAMA_8B, NO_WINDOW)] * 32)
    assert spec.block_bytes(itemsize=2) == 16 * (128 << 10)


def test_a_head_may_be_padded():
    spec = CacheSpec.paged([(AttentionShape(1, 1, 80), NO_WINDOW)])
    assert spec.block_bytes(4, head_alignment=32) == 16 * 2 * 96 * 4
