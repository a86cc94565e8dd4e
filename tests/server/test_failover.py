import psutil

from tests.support.server import wait_for


def test_answers_outlive_their_replica(server):
    request = {"model": "spare", "prompt": "a", "seed": 3, "max_tokens": 8000, "stream": True}
    kinds = [
        {"extra_body": {"ignore_eos": True}, "temperature": 0},
        {"extra_body": {"ignore_eos": True}, "presence_penalty": 0.5},
        {"extra_body": {"guided_regex": "([a-f]{3}:[g-z]{2} ){2000}"}},
    ]

    def run(disturb):
        streams = [server.client.completions.create(**request | kind) for kind in kinds]
        chunks = [[next(stream)] for stream in streams]
        disturb()
        for got, stream in zip(chunks, streams, strict=True):
            got += stream
        return [("".join(c.choices[0].text for c in got), got[-1].usage) for got in chunks]

    def kill():
        [replica] = server.status("spare")["replicas"]
        psutil.Process(replica["pid"]).kill()
        assert replica["running"] == 3

    assert run(lambda: None) == run(kill)
    assert wait_for(lambda: server.status("spare")["replicas"])[0]["kv_blocks_held"] == 0
