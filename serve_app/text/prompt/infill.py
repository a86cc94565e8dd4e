"""Prompts that ask a code model to fill in the middle."""

from typing import Any

from serve_app.errors import RequestError
from serve_app.types import Encoded, Text

_PREFIX = "{{ messages[0].content }}"
_SUFFIX = "{{ messages[1].content }}"
# A model has the first layout whose other texts are all tokens of its own.
_LAYOUTS = (
    ("<fim_prefix>", _PREFIX, "<fim_suffix>", _SUFFIX, "<fim_middle>"),  # StarCoder, WizardCoder
    ("<fim-prefix>", _PREFIX, "<fim-suffix>", _SUFFIX, "<fim-middle>"),  # SantaCoder
    ("<|fim_prefix|>", _PREFIX, "<|fim_suffix|>", _SUFFIX, "<|fim_middle|>"),  # Qwen, Granite
    ("<｜fim▁begin｜>", _PREFIX, "<｜fim▁hole｜>", _SUFFIX, "<｜fim▁end｜>"),  # DeepSeek
    ("▁<PRE>", _PREFIX, "▁<SUF>", _SUFFIX, "▁<MID>"),  # Code Llama, and WizardCoder on it
    ("[SUFFIX]", _SUFFIX, "[PREFIX]", _PREFIX),  # Codestral
)
# A chat model's end token is not the one that it learned to end a middle with.
_ENDS = (
    *("<|endoftext|>", "▁<EOT>", "<fim_pad>", "<|fim_pad|>"),
    *("<file_sep>", "<|file_sep|>", "<|file_separator|>"),
)


class InfillEncoder:
    """Encodes a prefix and a suffix with one model's fill-in-the-middle tokens."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        added = tokenizer.get_added_vocab()
        known = {*added, _PREFIX, _SUFFIX}
        layout = next((layout for layout in _LAYOUTS if known.issuperset(layout)), ())
        self._template = "".join(layout)
        self._end_tokens = [added[text] for text in (*_ENDS, *layout) if text in added]

    def encode(self, prompt: Text) -> Encoded:
        if not self._template:
            problem = "This model has no fill-in-the-middle tokens, so it cannot take 'suffix'."
            raise RequestError(problem, "suffix")
        # Through a template, which keeps control tokens in the two texts as text.
        tokens = self._tokenizer.apply_chat_template(
            [{"role": "user", "content": text} for text in (prompt.text, prompt.suffix)],
            chat_template=self._template,
            sanitize_control_tokens=True,
            return_dict=False,
        )
        usual_start = self._tokenizer.encode("", add_special_tokens=prompt.add_special_tokens)[:1]
        bos = usual_start if usual_start == [self._tokenizer.bos_token_id] else []
        return Encoded([*bos, *tokens], end_tokens=self._end_tokens)
