"""Runners with faults that a test switches on, by writing files that the replicas look for."""

import os
import time
from contextlib import contextmanager
from pathlib import Path

from serve_app.runners.native import FusedRunner

HANGING_PROMPT = [11, 12, 13]
_FOLDER_VARIABLE = "TOKENRAY_TEST_FAULTS"
_BRAKED_STEP_S = 0.2


class Faults:
    """A test's switches for the runners below. Start the server with `environment`."""

    def __init__(self, folder):
        self._folder = folder
        self.environment = {_FOLDER_VARIABLE: str(folder)}

    def brake(self, model, from_position=0):
        """Inside `with`, the model crawls, so that the test decides how long a stream stays open.

        It does not stop, since an engine takes and drops jobs only between steps.
        """
        return self._switched_on(f"brake-{model}", str(from_position))

    def hold_loading(self):
        return self._switched_on("hold")

    def hang_once(self):
        return self._switched_on("hang")

    def fail_every_step(self, pid):
        return self._switched_on(f"fail-{pid}")

    @contextmanager
    def _switched_on(self, name, content=""):
        # By renaming, so that no replica reads half a file.
        (self._folder / "next").write_text(content)
        (self._folder / "next").replace(self._folder / name)
        try:
            yield
        finally:
            (self._folder / name).unlink(missing_ok=True)


def _switch(name):
    return Path(os.environ[_FOLDER_VARIABLE], name)


class NeverLoads(FusedRunner):
    def __init__(self, context):
        time.sleep(3600)


class LoadsLate(FusedRunner):
    """Obeys `Faults.hold_loading`."""

    def __init__(self, context):
        super().__init__(context)
        print("held while loading", flush=True)
        while _switch("hold").exists():
            time.sleep(0.1)


class Braked(FusedRunner):
    """Obeys `Faults.brake`."""

    def __init__(self, context):
        super().__init__(context)
        self._brake = _switch(f"brake-{context.card.name}")

    def forward(self, batch):
        try:
            from_position = int(self._brake.read_text())
        except FileNotFoundError:
            return super().forward(batch)
        if batch.positions.max() >= from_position:
            time.sleep(_BRAKED_STEP_S)
        return super().forward(batch)


class HangsOnce(Braked):
    """After `Faults.hang_once`, hangs in the first step that is just HANGING_PROMPT."""

    def forward(self, batch):
        if _switch("hang").exists() and batch.tokens.tolist() == HANGING_PROMPT:
            _switch("hang").unlink()
            time.sleep(3600)
        return super().forward(batch)


class LosesItsDevice(Braked):
    """Obeys `Faults.fail_every_step`, as a runner does whose GPU has had a fault."""

    def forward(self, batch):
        if _switch(f"fail-{os.getpid()}").exists():
            raise RuntimeError("the device is lost")
        return super().forward(batch)
