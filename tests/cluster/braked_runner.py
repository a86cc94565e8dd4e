import time
from pathlib import Path

from serve_app.runners.native import FusedRunner


class BrakedRunner(FusedRunner):
    """Crawls while ~/brake exists, so that a test decides how long a stream stays open."""

    def forward(self, batch):
        if (Path.home() / "brake").exists():
            time.sleep(0.2)
        return super().forward(batch)
