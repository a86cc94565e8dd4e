"""Every protocol on the real server and a real model."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import anthropic
import grpc
import openai
import pytest
import torch
import transformers
import yaml
from ray.serve.schema import ServeDeploySchema

from serve_app.config import parse_config
from serve_app.protocols.jina import wire
from tests.support.models import greedy_reference
from tests.support.server import ROOT, wait_for
from tests.support.sockets import exllama, textgen

ASK = [{"role": "user", "content": "What is the capital of France?"}]


def jina_request(question, **conf):
    document = {"message": [{"role": "user", "content": question}], "gen_conf": conf}
    return wire.write({"endpoint": "/stream"}, document).data


@pytest.fixture(scope="module")
def channel(server):
    with grpc.insecure_channel(f"127.0.0.1:{server.grpc_port}") as channel:
        yield channel


def stream_doc(channel, request):
    return channel.unary_stream("/jina.JinaSingleDocumentRequestRPC/stream_doc")(
        request, timeout=120
    )


def test_21_mixed_clients_each_get_transformers_text(server, channel, smollm):
    tokenizer = transformers.AutoTokenizer.from_pretrained(smollm)
    model = transformers.AutoModelForCausalLM.from_pretrained(smollm, dtype=torch.float32)
    greedy = {"model": "smollm", "temperature": 0}

    def by_textgen(messages, prompt):
        with server.socket("/api/v1/stream?model=smollm") as socket:
            return textgen(socket, {"prompt": prompt, "max_new_tokens": 12, "do_sample": False})[0]

    def by_exllama(messages, prompt):
        with server.socket("/") as socket:
            return exllama(socket, "other", text=prompt, maxNew=12, top_k=1)[-1]["response"][:-4]

    def by_jina(messages, prompt):
        *_, last = stream_doc(channel, jina_request(messages[0]["content"], max_new_tokens=12))
        return wire.read(wire.Frame(last))[2]["text"]

    def by_chat(messages, prompt):
        reply = server.client.chat.completions.create(messages=messages, max_tokens=12, **greedy)
        return reply.choices[0].message.content

    def by_completions(messages, prompt):
        return (
            server.client.completions.create(prompt=prompt, max_tokens=12, **greedy).choices[0].text
        )

    def by_responses(messages, prompt):
        with server.client.responses.stream(
            input=messages, max_output_tokens=12, **greedy
        ) as stream:
            return "".join(e.delta for e in stream if e.type == "response.output_text.delta")

    def by_anthropic(messages, prompt):
        options = {"model": "smollm", "max_tokens": 12, "extra_body": greedy}
        with server.anthropic.messages.stream(messages=messages, **options) as stream:
            return stream.get_final_text()

    clients = [by_textgen, by_exllama, by_jina, by_chat, by_completions, by_responses, by_anthropic]
    work = []
    for topic in ("cats", "rivers", "Rome"):
        messages = [{"role": "user", "content": f"Tell me about {topic}."}]
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        want = tokenizer.decode(greedy_reference(model, tokenizer.encode(prompt), 12))
        work += [(client, messages, prompt, want) for client in clients]
    with ThreadPoolExecutor(len(work)) as pool:
        assert list(pool.map(lambda job: job[0](*job[1:3]), work)) == [job[3] for job in work]


def test_clients_that_leave_free_their_sequences(server, channel, braked):
    def running():
        return server.status("narrow")["replicas"][0]["running"]

    with server.socket("/api/v1/stream?model=narrow", max_queue=None) as socket:
        socket.send(json.dumps({"prompt": "a", "max_new_tokens": 60_000, "ban_eos_token": True}))
        wait_for(running)
    wait_for(lambda: not running())
    call = stream_doc(
        channel, jina_request("a", model="narrow", max_new_tokens=60_000, min_new_tokens=60_000)
    )
    wait_for(running)
    call.cancel()
    wait_for(lambda: not running())


def test_jinas_dry_run_and_bad_bytes(channel):
    assert channel.unary_unary("/jina.JinaGatewayDryRunRPC/dry_run")(b"", timeout=60) == b""
    [reply] = stream_doc(channel, b"\xff")
    assert b"not a Jina request" in reply


def test_an_oversized_frame_keeps_the_connection(server):
    with server.socket("/api/v1/stream?model=tiny") as socket:
        assert "at most" in textgen(socket, "a" * 6_000_000)[1]
        assert textgen(socket, {"prompt": "a", "max_new_tokens": 1})[1] is None


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("textgen", "Paris"),
        ("exllama", "Paris"),
        ("grpc", "Paris"),
        ("chat", "finish_time"),
        ("tools", 'capital_of {"country": "France"}'),
    ],
)
def test_the_example_clients(server, name, text):
    port = server.grpc_port if name == "grpc" else server.port
    script = ROOT / f"examples/{name}_client.py"
    assert text in subprocess.check_output([sys.executable, script, str(port)], text=True)


@pytest.mark.parametrize(("name", "port"), [("textgen", 5005), ("exllama", 8080), ("jina", 8000)])
def test_the_example_configs(name, port):
    config = ServeDeploySchema(**yaml.safe_load((ROOT / f"examples/{name}.yaml").read_text()))
    assert config.http_options.port == port
    assert parse_config(config.applications[0].args).echo_plain_prompts == (name == "textgen")


def test_timing_fields_and_usage_on_the_last_chunk(server):
    options = {"model": "smollm", "messages": ASK, "max_tokens": 4}
    *earlier, last = server.client.chat.completions.create(**options, stream=True)
    for reply in (last, server.client.chat.completions.create(**options)):
        assert 0 < reply.response_time <= reply.finish_time
        assert (reply.output_token, reply.input_tokens) == (
            reply.usage.completion_tokens,
            reply.usage.prompt_tokens,
        )
    assert [chunk.usage for chunk in earlier] == [None] * len(earlier)
    continuous = {"include_usage": True, "continuous_usage_stats": True}
    chunks = server.client.chat.completions.create(
        **options, stream=True, stream_options=continuous
    )
    assert next(chunks).usage.completion_tokens == 1


def test_n_and_lists_of_prompts(server):
    options = {"model": "smollm", "max_tokens": 6, "seed": 1}
    prompts = ["Once upon a", "My dog is"]
    reply = server.client.completions.create(prompt=prompts, n=2, **options)
    texts = [choice.text for choice in reply.choices]
    assert ([choice.index for choice in reply.choices], len(set(texts))) == ([0, 1, 2, 3], 4)
    assert (
        texts[2] == server.client.completions.create(prompt=prompts[1], **options).choices[0].text
    )
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (6, 24)
    streamed = [""] * 4
    for chunk in server.client.completions.create(prompt=prompts, n=2, stream=True, **options):
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert streamed == texts


def test_continuing_the_assistants_message(server):
    messages = [*ASK, {"role": "assistant", "content": "The capital of France is"}]
    options = {"model": "smollm", "messages": messages, "max_tokens": 1}
    chat = server.client.chat.completions.create(
        **options, temperature=0, extra_body={"continue_final_message": True}
    )
    message = server.anthropic.messages.create(**options, extra_body={"temperature": 0})
    assert (chat.choices[0].message.content, message.content[0].text) == (" Paris", " Paris")
    assert message.stop_reason == "max_tokens"


def test_the_tokenizer_routes(server, smollm):
    tokenizer = transformers.AutoTokenizer.from_pretrained(smollm)
    tokens = server.post("/tokenize", {"prompt": "a 你好", "add_special_tokens": False}).json()[
        "tokens"
    ]
    assert tokens == tokenizer.encode("a 你好")
    assert server.post("/detokenize", {"tokens": tokens}).json() == {"prompt": "a 你好"}
    want = tokenizer.apply_chat_template(ASK, add_generation_prompt=True, return_dict=False)
    assert server.post("/tokenize", {"messages": ASK}).json()["tokens"] == want
    assert server.get("/tokenizer_info").json()["eos_token"] == "<|im_end|>"
    assert server.post("/detokenize", {"tokens": [-1]}).json()["error"]["param"] == "tokens"


def test_a_forced_tool_round_trip_on_each_api(server):
    schema = {
        "type": "object",
        "properties": {"country": {"enum": ["France"]}},
        "required": ["country"],
    }
    tools = [{"type": "function", "name": "capital", "parameters": schema}]
    options = {"model": "smollm", "tools": tools, "temperature": 0, "max_output_tokens": 30}
    [call] = server.client.responses.create(input=ASK, tool_choice="required", **options).output
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Paris"}
    assert json.loads(call.arguments) == {"country": "France"}
    assert server.client.responses.create(input=[*ASK, call, result], **options).output

    options = {
        "model": "smollm",
        "tools": [{"name": "capital", "input_schema": schema}],
        "max_tokens": 30,
    }
    message = server.anthropic.messages.create(
        messages=ASK, tool_choice={"type": "tool", "name": "capital"}, **options
    )
    [use] = message.content
    assert (use.input, message.stop_reason) == ({"country": "France"}, "tool_use")
    result = [{"type": "tool_result", "tool_use_id": use.id, "content": "Paris"}]
    turns = [*ASK, {"role": "assistant", "content": [use]}, {"role": "user", "content": result}]
    assert server.anthropic.messages.create(messages=turns, **options).content


def test_each_api_has_its_own_errors(server):
    with pytest.raises(anthropic.NotFoundError) as caught:
        server.anthropic.messages.create(model="claude", messages=ASK, max_tokens=1)
    assert caught.value.body["error"]["type"] == "not_found_error"
    with pytest.raises(anthropic.BadRequestError, match="max_tokens"):
        server.anthropic.messages.create(model="smollm", messages=ASK, max_tokens=-1)
    with pytest.raises(openai.BadRequestError, match="does not support 'previous_response_id'"):
        server.client.responses.create(model="smollm", input="a", previous_response_id="resp_1")
