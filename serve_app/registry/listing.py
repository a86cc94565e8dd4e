"""The models as GET /admin/models gives them."""

import asyncio
from typing import Any

from serve_app.registry.models import State
from serve_app.registry.revision import Revision
from serve_app.registry.store import as_json
from serve_app.weights.storage import disk_use


async def list_models(state: State) -> list[dict[str, Any]]:
    """An added model that could not be restored is among them, with its `error`."""
    served = dict(state.served)
    entries = {name: revision.entry for name, revision in served.items()}
    entries |= {name: item.entry for name, item in state.added.items()}
    return [
        {
            "name": name,
            "origin": "api" if name in state.added else "config",
            "entry": as_json(entry),
            "error": state.faults.get(name),
            **await asyncio.to_thread(_details, served.get(name)),
        }
        for name, entry in entries.items()
    ]


def _details(revision: Revision | None) -> dict[str, Any]:
    uses = [disk_use(files) for files in set(revision.all_files)] if revision else []
    return {
        "device": revision and revision.spec.config.compute_device,
        "gpu": revision and revision.spec.config.gpu_share,
        "downloaded_bytes": sum(use.downloaded for use in uses),
        "packed_bytes": sum(use.packed for use in uses),
    }
