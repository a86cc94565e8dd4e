"""A runner of your own. `tokenray serve examples/custom_runner.yaml` serves a model with it."""

from pathlib import Path
from typing import Any

from serve_app.plugins import PagedRunner


class ShallowRunner(PagedRunner):
    """Drops a Llama-shaped model's last block but one: a little faster, and a little worse."""

    name = "shallow"

    def load_model(self, folder: Path) -> Any:
        model = super().load_model(folder)
        del model.model.layers[-2]
        return model
