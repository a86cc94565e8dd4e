import numpy as np
import pytest

from serve_app.assemble import load_engine
from tests.support.models import finish, spec_for
from tests.support.retrieval import TEXTS, embedding_job, letter_tokenizer, tiny_encoder, vectors


@pytest.fixture(scope="module")
def spec(tmp_path_factory):
    folder = tmp_path_factory.mktemp("embedder")
    tiny_encoder(folder)
    return spec_for(folder)


@pytest.fixture
def engine(spec):
    return load_engine(spec)


def raise_when(engine, condition, error):
    forward = engine.runner.forward

    def faulty(batch):
        if condition(batch):
            raise error
        return forward(batch)

    engine.runner.forward = faulty


def test_a_query_overtakes_large_jobs(spec, engine):
    large = [engine.add(embedding_job(spec, TEXTS * 100)) for _ in range(4)]
    engine.step()
    query = engine.add(embedding_job(spec, ["cats"]))
    for _ in range(3):
        engine.step()
    assert query.progress.is_last
    assert not any(job.progress.is_last for job in large)


def test_a_cancelled_job_leaves_nothing(spec, engine):
    handle = engine.add(embedding_job(spec, TEXTS * 100))
    engine.step()
    engine.cancel(handle)
    assert engine.idle
    assert not engine.scheduler.running
    assert not engine.scheduler.waiting
    assert engine.scheduler.pool.held == 0


def test_steps_shrink_until_they_fit(spec, engine):
    job = embedding_job(spec, TEXTS * 5)
    want = vectors(engine, job)
    raise_when(engine, lambda batch: len(batch.tokens) > 300, MemoryError)
    np.testing.assert_array_equal(vectors(engine, job), want)


@pytest.mark.parametrize("error", [MemoryError, RuntimeError])
def test_a_text_that_fails_costs_no_other_job(spec, engine, error):
    good = embedding_job(spec, TEXTS)
    want = vectors(engine, good)
    poison = letter_tokenizer().convert_tokens_to_ids("#")
    raise_when(engine, lambda batch: poison in batch.tokens, error)
    bad, other = finish(engine, embedding_job(spec, ["a", "#", "b"]), good)
    assert bad.error
    np.testing.assert_array_equal(other.vectors, want)
    assert engine.scheduler.pool.held == 0
