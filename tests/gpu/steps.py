"""Layouts for tests of single kernels."""

from serve_app.backends.torch.inputs import StepInputs
from serve_app.backends.torch.layout import lay_out
from serve_app.backends.torch.ranks import Ranks
from serve_app.engine.batch import Batch
from serve_app.types import Job, SamplingParams
from tests.gpu.hardware import DEVICE

JOB = Job([0], SamplingParams())


def inputs_for(spec):
    return StepInputs(DEVICE, 1 << 14, 4, 16, bool(spec.window), Ranks())


def layout_for(chunks, spec, mostly_decodes=False):
    return lay_out(Batch.pack(chunks), spec, inputs_for(spec), mostly_decodes)
