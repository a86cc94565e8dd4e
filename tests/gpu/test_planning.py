"""The memory planner and layer placement, on the shapes of real models."""

import gc
import re

import pytest
import torch

from benchmarks.random_models import GROUP, random_model, save_model
from serve_app.assemble import open_model
from serve_app.backends.torch.cache import TorchCache
from serve_app.backends.torch.weights import TorchWeights, buffer_bytes
from serve_app.description import describe_model
from serve_app.engine.cache_spec import NO_WINDOW, AttentionShape, CacheSpec
from serve_app.engine.config import EngineConfig
from serve_app.errors import SetupError
from serve_app.models.graph import Graph
from serve_app.models.registry import family_for
from serve_app.planning.gpu_memory import (
    GIB,
    MemoryUse,
    allocator_limit,
    count_blocks,
    place_layers,
)
from serve_app.runners.hf.placement import find_layers, place_model, weight_bytes
from serve_app.weights.tensors import Tensors
from tests.gpu.hardware import CpuAsGpus

CARD_24, CARD_80 = 24 * GIB, 80 * GIB


def sizes(shape, four_bits):
    """Of each layer, and of the rest. A group's scale and zero point take three bytes."""
    layers, rest = find_layers(random_model(shape, torch.float16, "meta"))
    matrices = sum(p.numel() for p in layers[0].parameters() if p.dim() == 2)
    saved = int(matrices * (2 - 0.5 - 3 / GROUP)) if four_bits else 0
    return [weight_bytes([layer]) - saved for layer in layers], weight_bytes(rest, False)


@pytest.fixture(scope="module")
def llama():
    return sizes("llama-70b", four_bits=True)


@pytest.fixture(scope="module")
def bigcode():
    return sizes("bigcode-15b", four_bits=True)


def loads(model, places):
    layers, rest = model
    held = [sum(s for s, p in zip(layers, places, strict=True) if p == d) for d in set(places)]
    return [held[0] + rest, *held[1:]]


def test_weights_add_up_to_the_published_parameter_counts():
    for shape, parameters in (("llama-70b", 68.98e9), ("bigcode-15b", 15.52e9)):  # its head is tied
        layers, rest = sizes(shape, four_bits=False)
        assert sum(layers) + rest == pytest.approx(2 * parameters, rel=0.003)


def test_llama_70b_on_two_24_gib_cards(llama):
    places = place_layers(*llama, [CARD_24] * 2, 2, [17.6, 18.9])
    first, second = held = loads(llama, places)
    assert (len(places), places) == (80, sorted(places))
    assert first <= 17.6 * GIB
    assert first < second <= 18.9 * GIB
    devices = [torch.device("cuda", place) for place in places]
    spec = CacheSpec.paged([(AttentionShape(64, 8, 128), NO_WINDOW)] * 80)
    blocks = TorchCache(spec, devices, torch.float16).block_bytes
    assert blocks.total() == 16 * 320 << 10  # 320 KiB a token
    usage = [
        MemoryUse(allocator_limit(CARD_24, 2), weights, GIB // 2, block)
        for weights, block in zip(held, blocks.values(), strict=True)
    ]
    count = count_blocks(usage, None, 3)
    assert count * 16 > 4 * 4096
    spare = [u.limit - u.weights - u.activations - count * u.block for u in usage]
    assert 0 < min(spare) < 1.5 * GIB


@pytest.mark.parametrize("cards", [2, 3, 4, 8])
def test_an_even_split(cards, llama):
    held = loads(llama, place_layers(*llama, [CARD_24] * cards, cards))
    assert len(held) == cards
    assert max(held) < sum(held) / cards + llama[0][0]


@pytest.mark.parametrize(
    ("share", "split", "message"),
    [
        (1, None, "need 34.3 GiB, but 'gpu: 1' has room for 22.8; it takes at least 'gpu: 2'"),
        (2, [16, 17], "need 34.3 GiB, in layers of 0.42, which do not fit in gpu_split [16, 17]"),
        (2, [17.6, 30], "gpu_split gives a GPU 30 GiB of weights, but it has room for 22.8"),
    ],
)
def test_what_cannot_be_placed_says_why(share, split, message, llama):
    with pytest.raises(SetupError, match=re.escape(message)):
        place_layers(*llama, [CARD_24] * share, share, split)


@pytest.mark.parametrize("card", [16 * GIB, CARD_24, CARD_80])
def test_the_fraction_that_is_advised_is_the_least_that_fits(card, bigcode):
    with pytest.raises(SetupError, match=r"weights need 8\.1 GiB") as caught:
        place_layers(*bigcode, [card], 0.1)
    advised = float(re.search(r"at least 'gpu: ([\d.]+)'", str(caught.value))[1])
    assert place_layers(*bigcode, [card], advised) == [0] * 40
    with pytest.raises(SetupError):
        place_layers(*bigcode, [card], advised - 0.01)


def test_a_cache_takes_what_is_left_of_its_own_share(bigcode):
    weights, block = sum(bigcode[0]) + bigcode[1], 16 * 40 * 2 * 128 * 2
    usage = MemoryUse(allocator_limit(CARD_80, 0.4), weights, GIB, block)
    taken = weights + GIB + count_blocks([usage], None, 3) * block
    assert 0.35 * CARD_80 < taken < 0.4 * CARD_80 - GIB // 2
    assert count_blocks([usage], 2, 3) == 2 * GIB // block
    with pytest.raises(SetupError, match=r"kv_cache_gb is 30, but .* to 20\.2"):
        count_blocks([usage], 30, 3)
    with pytest.raises(SetupError, match="no room for a KV cache"):
        count_blocks([usage._replace(activations=12 * GIB)], None, 3)


def test_inputs_follow_the_layers_to_their_device_and_the_result_comes_back():
    class Note(torch.Tensor):
        def to(self, device):
            moves.append(device.type)
            return torch.zeros(self.shape, device=device)

    moves = []
    model = random_model("llama-tiny", torch.float32, "cpu", num_hidden_layers=4)
    layers = model.model.layers
    # A result on the meta device has no values to copy back, so note the request.
    layers[-1].register_forward_hook(lambda _m, _a, out: torch.zeros(out.shape).as_subclass(Note))
    place_model(model, CpuAsGpus(2, ["cpu", "meta"]), None)
    assert [next(layer.parameters()).device.type for layer in layers] == ["cpu"] * 2 + ["meta"] * 2
    assert model(torch.tensor([[1, 2]]), use_cache=False).logits.device.type == "cpu"
    assert moves == ["cpu"]


def host_tensor_bytes():
    gc.collect()
    tensors = (found for found in gc.get_objects() if type(found) is torch.Tensor)
    return sum(tensor.nbytes for tensor in tensors if tensor.device.type == "cpu")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("four_bits", "settings"),
    [(True, {}), (False, {"dtype": "float16"}), (False, {"quantize": "int4"})],
)
def test_no_layer_waits_on_the_host_for_a_later_one(four_bits, settings, tmp_path, monkeypatch):
    def read_and_look(tensors, name, *arguments):
        if name.startswith("model.layers.3.mlp.down_proj") and name.endswith("weight"):
            held.append(host_tensor_bytes() - before)
        return read(tensors, name, *arguments)

    model = random_model("llama-tiny", torch.float32, "cpu", num_hidden_layers=4)
    save_model(model, tmp_path, four_bits)
    description = describe_model(EngineConfig(str(tmp_path), device="cuda", **settings))
    graph = Graph(family_for(description.config_json))
    context = open_model(description)
    read, held, before = Tensors.read, [], host_tensor_bytes()
    monkeypatch.setattr(Tensors, "read", read_and_look)
    TorchWeights(graph, context, CpuAsGpus(devices=["meta"]), torch.float16)
    layer_in_4_bits = sum(weight.numel() for weight in model.model.layers[0].parameters()) // 2
    assert max(held) < layer_in_4_bits


@pytest.mark.parametrize(
    ("four_bits", "quantize"), [(False, "none"), (True, "none"), (False, "int8")]
)
def test_layers_are_placed_by_the_sizes_that_they_will_have(four_bits, quantize, tmp_path):
    class Noting(CpuAsGpus):
        def place(self, layers, rest, split_gib):
            self.expected = layers
            return super().place(layers, rest, split_gib)

    sizes = {"hidden_size": 512, "intermediate_size": 1024}
    save_model(random_model("llama-tiny", torch.float16, "cpu", **sizes), tmp_path, four_bits)
    description = describe_model(EngineConfig(str(tmp_path), device="cuda", quantize=quantize))
    graph, devices = Graph(family_for(description.config_json)), Noting(2, ["meta", "meta"])
    weights = TorchWeights(graph, open_model(description), devices, torch.float16)
    layer = sum(map(buffer_bytes, weights.linears.values())) / 2
    assert devices.expected == pytest.approx([layer] * 2, rel=0.07)
