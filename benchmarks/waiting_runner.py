"""A runner that stands for a GPU: each step waits, and takes no CPU time.

It also loads in a checkout of the release before `runners/native.py`, to be compared with that.
"""

import os
import threading
import time
from pathlib import Path
from typing import Any

import numpy as np

try:
    from serve_app.runners.native import FusedRunner
except ImportError:
    from serve_app.runners.fused.runner import FusedRunner  # type: ignore[no-redef, import-not-found]

_STEP_S = 0.007
_WORDS = range(260, 1024)  # in SmolLM's vocabulary, these tokens are whole characters


class WaitingRunner(FusedRunner):
    """Writes the id of the engine's thread to the file that ENGINE_THREAD_FILE names."""

    def __init__(self, context: Any) -> None:
        super().__init__(context)
        self._random = np.random.default_rng(0)
        self._thread = 0

    def forward(self, batch: Any) -> Any:
        if self._thread != threading.get_native_id():
            self._thread = threading.get_native_id()
            Path(os.environ["ENGINE_THREAD_FILE"]).write_text(str(self._thread))
        is_packed = hasattr(batch, "logit_rows")
        rows = len(batch.logit_rows) if is_packed else sum(chunk.logits for chunk in batch)
        logits = np.zeros((rows, _WORDS.stop), np.float32)
        logits[np.arange(rows), self._random.integers(_WORDS.start, _WORDS.stop, rows)] = 1
        time.sleep(_STEP_S)
        return logits
