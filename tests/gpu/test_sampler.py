"""Against the CPU's sampler, which its own tests hold against transformers."""

import numpy as np
import pytest
import torch

from serve_app.backends.cpu.sampler import CpuSampler
from serve_app.backends.torch import sampler as module
from serve_app.backends.torch.devices import HostCpu
from serve_app.backends.torch.ranks import Ranks
from serve_app.backends.torch.sampler import TorchSampler
from serve_app.engine.sampling import NO_TOKEN, SampleRows
from serve_app.engine.sequence import Sequence
from serve_app.kernels.cuda import sampling as kernel
from serve_app.types import Job, SamplingParams
from tests.gpu.hardware import DEVICE, HAS_CUDA, CpuAsGpus
from tests.gpu.launches import Launches

VOCABULARY = 203
SETTINGS = [
    {},
    {"temperature": 0},
    {"temperature": 0.5, "top_k": 7},
    {"temperature": 1.5, "top_p": 0.6},
    {"min_p": 0.1},
    {"top_k": 10**6, "top_p": 0.999},
    {"temperature": 0.8, "top_k": 20, "top_p": 0.8, "min_p": 0.02},
    {"logit_bias": {3: 5.0, 4: -100.0}, "repetition_penalty": 1.8},
    {"frequency_penalty": 1.0, "presence_penalty": -2.0},
    {"min_tokens": 200, "stop_token_ids": range(100)},
]


class EveryThird:
    """A grammar."""

    error = complete = None

    def allowed(self, vocabulary):
        return np.arange(vocabulary) % 3 == 1

    def allowed_bits(self, vocabulary):
        padded = self.allowed(vocabulary + -vocabulary % 32)
        return np.packbits(padded, bitorder="little").view(np.int32)


@pytest.fixture(scope="module")
def kernel_sampler():
    devices = CpuAsGpus()
    sampler = TorchSampler(devices)
    sampler.rehearse(torch.zeros(1, VOCABULARY, device=DEVICE))
    assert devices.fast_paths == {"sampler": "on"}
    return sampler


@pytest.fixture(params=["kernel", "reference"])
def sampler(request, kernel_sampler):
    return kernel_sampler if request.param == "kernel" else TorchSampler(HostCpu(Ranks()))


def sequence(seed, grammar=None, **sampling):
    job = Job([3, 4, *range(60)], SamplingParams(seed=seed, **sampling), [5, 5, *range(50, 99)])
    return Sequence(job, 1000, grammar)


def mixed(count):
    grammars = [None if row % 7 else EveryThird() for row in range(count)]
    return [sequence(row, grammars[row], **SETTINGS[row % len(SETTINGS)]) for row in range(count)]


def sample_on_both(sampler, logits, rows, team):
    got = sampler.sample(torch.tensor(logits, device=DEVICE), rows)
    return got, CpuSampler(team).sample(logits.copy(), rows)


def random_logits(rows, vocabulary=VOCABULARY, seed=0):
    return np.random.default_rng(seed).standard_normal((rows, vocabulary), np.float32) * 2


def test_the_same_seed_and_position_give_the_same_token(sampler, kernel_sampler, team):
    count = 11 if sampler is kernel_sampler and not HAS_CUDA else 500
    got, want = sample_on_both(sampler, random_logits(count), SampleRows(mixed(count)), team)
    assert got == want
    assert {token % 3 for token in got.tokens[::7]} == {1}


@pytest.mark.slow
@pytest.mark.parametrize("vocabulary", [128256 if HAS_CUDA else 9001])
def test_so_do_vocabularies_of_several_blocks_with_ties(vocabulary, team):
    logits = np.round(1.5 * random_logits(20, vocabulary) * 4) / 4
    devices = CpuAsGpus()
    got, want = sample_on_both(TorchSampler(devices), logits, SampleRows(mixed(20)), team)
    assert devices.fast_paths.is_on("sampler")
    assert got == want


def test_counts_follow_sequences_that_grow_fork_pause_and_repeat_a_step(team):
    sampler = TorchSampler(HostCpu(Ranks()))
    penalties = {"repetition_penalty": 1.5, "frequency_penalty": 0.7, "presence_penalty": 0.3}
    sequences = [sequence(seed, temperature=0.3, **penalties) for seed in range(50)]
    random = np.random.default_rng(0)
    logits = random_logits(60)  # the same at each step, so that only the penalties bring change
    for step in range(40):
        chosen = [s for s in sequences if random.random() < (0.3 if step < 20 else 0.9)]
        rows = SampleRows(chosen + [s.fork(int(logits[0].argmax())) for s in chosen[:3]])
        got, want = sample_on_both(sampler, logits[: len(rows.sequences)], rows, team)
        assert got == want
        for own, token in zip(chosen, got.tokens, strict=False):
            for _ in range(random.choice([0, 1, 1, 1, 1, 2])):
                own.append(token)


def test_a_prompt_token_that_has_no_logit_changes_no_other_row(team):
    beyond = Sequence(Job([VOCABULARY + 7], SamplingParams(repetition_penalty=9)), 10)
    plain = Sequence(Job([0], SamplingParams(temperature=0, repetition_penalty=9)), 10)
    logits = torch.zeros(3, VOCABULARY, device=DEVICE)
    logits[:, 7], logits[:, 8] = 2, 1
    sequences = [plain, beyond, plain.fork(1)]
    assert TorchSampler(HostCpu(Ranks())).sample(logits, SampleRows(sequences)).tokens[::2] == [
        7,
        7,
    ]


def test_scores_are_of_the_raw_logits_for_known_and_new_tokens(sampler, team):
    known = {0: 9, 2: NO_TOKEN, 4: 200}
    scored = {0: 0, 1: 3, 4: 5, 5: 0}
    rows = SampleRows([sequence(row, **SETTINGS[7]) for row in range(6)], known, scored)
    logits = random_logits(6)
    logprobs = torch.tensor(logits).log_softmax(1)
    got, want = sample_on_both(sampler, logits, rows, team)
    assert got.tokens == want.tokens
    assert got.scores.keys() == scored.keys()
    for row, score in got.scores.items():
        values, tokens = logprobs[row].topk(scored[row])
        assert score.logprob == pytest.approx(logprobs[row, got.tokens[row]].item(), abs=1e-5)
        assert [token for token, _ in score.likeliest] == tokens.tolist()
        assert [value for _, value in score.likeliest] == pytest.approx(values.tolist(), abs=1e-5)


@pytest.mark.parametrize("settings", [{"temperature": 0}, {"top_p": 0.5, "top_k": 3}])
def test_hopeless_logits_spoil_only_their_own_row(settings, sampler):
    logits = np.full((4, VOCABULARY), -np.inf, np.float32)
    logits[0, :2], logits[2, 39], logits[3, 5] = (np.nan, 1), 0, np.inf
    rows = SampleRows([sequence(row, **settings) for row in range(4)], {}, {0: 1, 2: 1})
    tokens, scores = sampler.sample(torch.tensor(logits, device=DEVICE), rows)
    assert (tokens, list(scores)) == ([NO_TOKEN, NO_TOKEN, 39, NO_TOKEN], [2])


def test_a_wrong_kernel_gives_way_to_the_reference(monkeypatch, team):
    monkeypatch.setattr(kernel, "choose", lambda logits, settings: logits.argmax(1).int())
    devices = CpuAsGpus()
    got, want = sample_on_both(TorchSampler(devices), random_logits(9), SampleRows(mixed(9)), team)
    assert got == want
    assert devices.fast_paths["sampler"].startswith("off: ArithmeticError")


@pytest.mark.skipif(HAS_CUDA, reason="counts the copies that CPU tensors do without")
def test_any_settings_take_at_most_six_launches_and_a_step_uploads_no_history(monkeypatch):
    launches = Launches()
    uploaded = []
    upload, download = module.upload_together, module.download

    def choose(logits, settings):
        launches.names.append("kernel")
        return torch.empty(len(logits), dtype=torch.int32)

    def counting_upload(arrays, device):
        launches.names.append("upload")
        uploaded.append(sum(map(len, arrays)))
        return upload(arrays, device)

    monkeypatch.setattr(module, "_checked_kernel", lambda devices, logits: choose)
    monkeypatch.setattr(module, "upload_together", counting_upload)
    monkeypatch.setattr(module, "download", lambda t: launches.names.append("down") or download(t))
    sampler = TorchSampler(CpuAsGpus())
    logits = torch.zeros(128, VOCABULARY)
    sampler.launch(logits[:1], SampleRows(mixed(1)))
    long = Job([*range(VOCABULARY)] * 40, SamplingParams(top_p=0.9, repetition_penalty=1.1))
    alike = [Sequence(long, 9000) for _ in range(128)]
    counted = []
    for sequences in (mixed(128), alike, alike):
        launches.names.clear()
        with launches:
            sampler.launch(logits, SampleRows(sequences))
        counted.append(launches.names[:])
        for own in alike:
            own.append(1)
    assert counted[0] == ["upload", "index_put_", "index_add_", "index_add_", "kernel", "down"]
    assert counted[2] == ["upload", "index_add_", "kernel", "down"]
    assert uploaded[-1] == 128 * 13
