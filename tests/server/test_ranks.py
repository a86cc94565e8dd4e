"""A replica with tensor parallelism, in a server of its own."""

import re

import psutil
import pytest

from tests.support.server import has_ended, running, wait_for, write_config

pytestmark = pytest.mark.slow
REQUEST = {"model": "split", "prompt": "a", "temperature": 0, "extra_body": {"ignore_eos": True}}


def ranks_of(server):
    [replica] = wait_for(lambda: server.status("split")["replicas"], 120)
    first = psutil.Process(replica["pid"])
    [follower] = first.children()
    return first, follower


def test_a_stream_outlives_a_rank_and_no_rank_outlives_the_first(tiny, tmp_path):
    split = {"name": "split", "gpu": 2, "tensor_parallel": True, "device": "cpu"}
    model = {"source": str(tiny), "max_context": 1024, "speculate": False, **split}
    with running(write_config(tmp_path, [model])) as server:
        server.wait_until_ready()
        complete = server.client.completions.create
        first, follower = ranks_of(server)
        with complete(**REQUEST, max_tokens=400, stream=True) as chunks:
            text = next(chunks).choices[0].text
            follower.kill()
            text += "".join(chunk.choices[0].text for chunk in chunks)
        assert has_ended(first)
        assert "its rank 1 ended with status -9" in server.log
        assert re.search(r'failovers_total\{model="split",.*\} 1.0', server.get("/metrics").text)
        assert text == complete(**REQUEST, max_tokens=400).choices[0].text

        first, follower = ranks_of(server)
        first.kill()
        wait_for(lambda: has_ended(follower))
