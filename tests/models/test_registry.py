import pytest

from serve_app.errors import UnsupportedError
from serve_app.models.registry import family_for
from tests.support.families import long_rope
from tests.support.models import TINY

LLAMA = TINY | {"model_type": "llama"}
GRANITE_4 = {
    "model_type": "granitemoehybrid",
    "num_local_experts": 0,
    "layer_types": ["attention"] * 2,
    "shared_intermediate_size": 64,
}


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"model_type": "opt"}, "it serves llama, .*, not 'opt'"),
        ({"hidden_act": "gelu"}, "no 'gelu' activation"),
        ({"auto_map": {"AutoModel": "own.Model"}}, "model code of its own"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "no dynamic rotary"),
        ({"partial_rotary_factor": 0.5}, "no partial default"),
        ({"rope_scaling": {"type": "linear"}}, "lacks 'factor'"),
        ({"num_attention_heads": 0}, "makes no sense"),
        ({"model_type": "qwen2", "layer_types": ["full_attention"]}, "makes no sense"),
        ({"model_type": "gpt_bigcode", "multi_query": False}, "alternate head by head"),
        ({"model_type": "gpt_bigcode", "activation_function": "relu"}, "no 'relu' activation"),
        ({"model_type": "gemma2", "hidden_activation": "gelu"}, "no 'gelu' activation"),
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, "see later ones"),
        ({"model_type": "phi3", "auto_map": {"AutoModelForCausalLM": "a.B"}}, "code of its own"),
        ({"model_type": "phi3", **long_rope(64, pairs=5)}, "needs 8 short and long factors"),
        ({"model_type": "mixtral", "num_experts_per_tok": 9}, "cannot choose 9 of 8 experts"),
        ({"model_type": "gpt_oss", "swiglu_alpha": 1.0}, "swiglu_alpha other than 1.702"),
        (GRANITE_4 | {"num_local_experts": 8}, "no experts"),
        (GRANITE_4 | {"layer_types": ["mamba", "attention"]}, "no Mamba layers"),
        (GRANITE_4 | {"shared_intermediate_size": 40}, r"parts of \[40, 40\] outputs"),
    ],
)
def test_what_the_ops_would_not_compute_exactly_is_refused(changes, reason):
    with pytest.raises(UnsupportedError, match=reason):
        family_for(LLAMA | changes)
