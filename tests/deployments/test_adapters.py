"""Adapters that come while an engine runs, against PEFT."""

import asyncio
from dataclasses import replace

import pytest

from serve_app.deployments.adapters import AdapterLoader
from serve_app.engine.loop import EngineLoop
from serve_app.errors import UnavailableError
from serve_app.weights.files import ModelFiles
from tests.support.loops import on_a_loop
from tests.support.models import adapt, engine_for, greedy_reference, job, tiny_model

PROMPT = list(range(10, 50))


@pytest.mark.parametrize("runner", ["fused", "fused-gpu"])
@on_a_loop
async def test_adapters_come_and_go_under_a_stream(runner, tmp_path):
    base = tiny_model(tmp_path, intermediate_size=77)
    models = {
        "first": adapt(base, tmp_path / "first", r=4, lora_alpha=32),
        "wide": adapt(base, tmp_path / "wide", r=40, lora_alpha=90, target_modules="all-linear"),
        "last": adapt(base, tmp_path / "last", r=2, lora_alpha=32),
    }
    adapt(tiny_model(tmp_path / "other", hidden_size=32), tmp_path / "unfit", r=2)
    engine = engine_for(tmp_path, runner=runner, adapters={"first": str(tmp_path / "first")})
    loop = EngineLoop(engine)
    loader = AdapterLoader(loop)

    async def answer(name, count=8, hold=None):
        """With `name` as the model's only adapter."""
        files = {name: ModelFiles(str(tmp_path / name))}
        own = replace(job(PROMPT, adapter=name, max_tokens=count), adapters=files)
        async with loader.loaded(own):
            tokens = [token async for progress in loop.stream(own) for token in progress.tokens]
            if hold:
                await hold.wait()
        return tokens

    try:
        release = asyncio.Event()
        stream = asyncio.create_task(answer("first", 40, release))
        assert await answer("wide") == greedy_reference(models["wide"], PROMPT, 8)
        assert engine.runner.adapter_names == ["first", "wide"]
        release.set()
        assert await stream == greedy_reference(models["first"], PROMPT, 40)

        with pytest.raises(UnavailableError, match="does not fit this model"):
            await answer("unfit")
        assert await answer("last") == greedy_reference(models["last"], PROMPT, 8)
        assert engine.runner.adapter_names == ["last"]
    finally:
        loop.close()
