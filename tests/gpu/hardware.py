"""These tests use a CUDA GPU if there is one, and otherwise Triton's interpreter."""

import torch

from serve_app.backends.torch.devices import Devices
from serve_app.planning.gpu_memory import GIB

HAS_CUDA = torch.cuda.is_available()
DEVICE = torch.device("cuda", 0) if HAS_CUDA else torch.device("cpu")
HAS_FLOAT8 = not HAS_CUDA or torch.cuda.get_device_capability() >= (8, 9)
# The interpreter has no arithmetic in bfloat16.
HALF = torch.bfloat16 if HAS_CUDA and torch.cuda.get_device_capability()[0] >= 8 else torch.float16
DTYPES = list(dict.fromkeys([torch.float32, torch.float16, HALF]))
BOUNDS = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}  # for one operation


def worst_row_error(got, want):
    got, want = got.flatten(1).double().cpu(), want.flatten(1).double().cpu()
    return ((got - want).norm(dim=1) / want.norm(dim=1)).max().item()


class CpuAsGpus(Devices):
    """All of the GPU path but the driver. A replay runs the work again, on the static buffers."""

    WEIGHTS, ACTIVATIONS = GIB // 2, GIB // 100

    has_triton = True
    has_bfloat16 = False

    def __init__(self, share=1.0, devices=("cpu",), **abilities):
        self.share = share
        vars(self).update(abilities)
        self.all = [torch.device(device) for device in devices]
        self.totals = [int(1.32 * GIB)] * len(devices)

    def held(self):
        return [self.WEIGHTS] * len(self.all)

    def peak(self, work):
        if not self.has_triton:  # the largest step would take the interpreter minutes
            work()
        return [self.WEIGHTS + self.ACTIVATIONS] * len(self.all)

    def capture(self, work, device):
        return work
