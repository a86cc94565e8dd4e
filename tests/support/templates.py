"""Small chat templates that write tools as each family does, on SmolLM2's tokenizer."""

import transformers
from tokenizers import AddedToken

from tests.support.models import spec_for, tiny_model

_TURNS = (
    "{% if tools %}Tools: {{ tools | tojson }}\n{% endif %}{% for m in messages %}"
    "{{ ROLE }}: {{ m.content }}{% for c in m.tool_calls %}CALL{% endfor %}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)
_CALL = "{{ c.function | tojson }}"
_LLAMA_CALL = "{{ {'name': c.function.name, 'parameters': c.function.arguments} | tojson }}"
_ID_CHECK = "{% if c.id | length != 9 %}{{ raise_exception('bad id') }}{% endif %}"
FORMATS = {
    "hermes": (f"<tool_call>\n{_CALL}\n</tool_call>", ["<tool_call>", "</tool_call>"]),
    "hermes in plain tokens": (f"<tool_call>\n{_CALL}\n</tool_call>", []),
    "llama3": (_LLAMA_CALL, ["<|python_tag|>"]),
    "mistral": (f"{_ID_CHECK}[TOOL_CALLS][{_CALL}]", ["[TOOL_CALLS]"]),
    "mistral-args": (
        "[TOOL_CALLS]{{ c.function.name }}[ARGS]{{ c.function.arguments | tojson }}",
        ["[TOOL_CALLS]", "[ARGS]"],
    ),
    "react": (None, []),
}


def tool_model(folder, smollm, format, thinks=""):
    """A tiny random model. `thinks` is added to the end of its template."""
    call, markers = FORMATS[format]
    tokenizer = transformers.AutoTokenizer.from_pretrained(smollm)
    tokenizer.add_tokens(
        [AddedToken(marker, special="tool_call" not in marker) for marker in markers]
    )
    if call:
        role = "'ipython' if m.role == 'tool' else m.role" if format == "llama3" else "m.role"
        tokenizer.chat_template = _TURNS.replace("CALL", call).replace("ROLE", role) + thinks
    else:
        tokenizer.chat_template = _TURNS.replace("CALL", "").replace("ROLE", "m.role")
    tokenizer.save_pretrained(folder)
    model = tiny_model(
        folder, vocab_size=len(tokenizer), max_position_embeddings=2048, hidden_size=32
    )
    model.lm_head.weight.data /= 20  # nearly even odds, so that a small bias decides
    model.save_pretrained(folder)
    return spec_for(folder, name="m", threads=1)
