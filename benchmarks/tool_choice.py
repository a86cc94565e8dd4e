"""How often a model calls the right tool with the right arguments.

python -m benchmarks.tool_choice server URL MODEL [--temperature T]
python -m benchmarks.tool_choice transformers SOURCE
"""

import argparse
import json
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import jinja2.sandbox
import requests

from benchmarks.tool_questions import QUESTIONS, Json, Question

MAX_TOKENS = 128
Calls = list[tuple[str, Any]]


def ask_server(url: str, model: str, temperature: float | None, question: Question) -> Calls:
    body: Json = {
        "model": model,
        "messages": [{"role": "user", "content": question.text}],
        "tools": question.tools,
        "max_tokens": MAX_TOKENS,
    }
    if temperature is not None:
        body |= {"temperature": temperature, "seed": QUESTIONS.index(question)}
    reply = requests.post(f"{url}/v1/chat/completions", json=body, timeout=600)
    reply.raise_for_status()
    [choice] = reply.json()["choices"]
    if choice["finish_reason"] != "tool_calls":
        return []
    functions = [call["function"] for call in choice["message"]["tool_calls"]]
    return [(function["name"], json.loads(function["arguments"])) for function in functions]


class Reference:
    """transformers' greedy `generate`, with the prompt that the model's makers give."""

    def __init__(self, source: str) -> None:
        import transformers

        self._tokenizer = transformers.AutoTokenizer.from_pretrained(source)
        self._model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype="float32")
        knows_tools = "tools" in self._tokenizer.chat_template
        self._system_prompt = None if knows_tools else _model_card_prompt(source)
        self._cache = transformers.DynamicCache()
        self._cached_tokens: list[int] = []

    def __call__(self, question: Question) -> Calls:
        messages = [{"role": "user", "content": question.text}]
        if self._system_prompt:
            system = self._system_prompt.render(tools=json.dumps(question.tools))
            messages.insert(0, {"role": "system", "content": system})
        inputs = self._tokenizer.apply_chat_template(
            messages, tools=question.tools, add_generation_prompt=True, return_tensors="pt"
        )
        prompt = inputs["input_ids"][0].tolist()
        self._keep_shared_prefix(prompt)
        [tokens] = self._model.generate(
            **inputs, cache=self._cache, max_new_tokens=MAX_TOKENS, do_sample=False
        )
        return _calls_in(self._tokenizer.decode(tokens[len(prompt) :]))

    def _keep_shared_prefix(self, prompt: list[int]) -> None:
        """Questions share their tools, which are most of a prompt."""
        pairs = enumerate(zip(prompt, self._cached_tokens, strict=False))
        shared = next((index for index, (new, old) in pairs if new != old), 0)
        if surplus := self._cache.get_seq_length() - shared:
            self._cache.crop(-surplus)
        self._cached_tokens = prompt


def _model_card_prompt(source: str) -> jinja2.Template:
    """SmolLM2's chat template knows no tools, and its model card has a system prompt for them."""
    from huggingface_hub import hf_hub_download

    card = Path(hf_hub_download(source, "README.md")).read_text()
    found = re.search(r'system_prompt = Template\("""(.*?)"""\)', card, re.DOTALL)
    if not found:
        raise SystemExit(f"{source} has no prompt for tools, in its template or its model card")
    return jinja2.sandbox.SandboxedEnvironment().from_string(found[1])


def _calls_in(text: str) -> Calls:
    calls: list[Json] = []
    try:
        for body in re.findall(r"<tool_call>(.*?)</tool_call>", text, re.DOTALL):
            value = json.loads(body)
            calls += value if isinstance(value, list) else [value]
        return [(call["name"], _parsed(call.get("arguments", {}))) for call in calls]
    except (ValueError, KeyError, TypeError):
        return []


def _parsed(arguments: Any) -> Any:
    """Granite sometimes writes them as a string, which a client could still read."""
    return json.loads(arguments) if isinstance(arguments, str) else arguments


def score(ask: Callable[[Question], Calls]) -> int:
    """An answer is right if it is the one labelled call. The case of letters does not count."""
    right = 0
    for question in QUESTIONS:
        calls = ask(question)
        if _folded(calls) == _folded([(question.name, question.arguments)]):
            right += 1
        else:
            print(f"wrong: {question.text} -> {calls}", flush=True)
    return right


def _folded(calls: Calls) -> Any:
    return json.loads(json.dumps(calls).lower())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    targets = parser.add_subparsers(dest="target", required=True)
    server = targets.add_parser("server")
    server.add_argument("url")
    server.add_argument("model")
    server.add_argument("--temperature", type=float, help="by default, none is sent")
    targets.add_parser("transformers").add_argument("source")
    options = parser.parse_args()
    if options.target == "server":
        right = score(partial(ask_server, options.url, options.model, options.temperature))
    else:
        right = score(Reference(options.source))
    print(f"{right} of {len(QUESTIONS)} right")


if __name__ == "__main__":
    main()
