"""Runners with faults that a test can set off."""

import time

from serve_app.runners.native import FusedRunner

HANGING_PROMPT = [11, 12, 13]


class NeverLoads:
    def __init__(self, source):
        time.sleep(3600)


class HangsOnce(FusedRunner):
    """Hangs in a step with HANGING_PROMPT, if the model's folder has a file `hang`."""

    def __init__(self, source):
        super().__init__(source)
        self._order = source.folder / "hang"

    def forward(self, batch):
        if self._order.exists() and any(chunk.job.prompt == HANGING_PROMPT for chunk in batch):
            self._order.unlink()
            time.sleep(3600)
        return super().forward(batch)
