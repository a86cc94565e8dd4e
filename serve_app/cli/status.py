"""`tokenray status`: a server's /status as a table, with a row for each replica."""

from typing import Any

from serve_app.cli.tables import one_line, print_table

_HEADINGS = "MODEL STATE QUEUED REPLICA NODE DEVICE RUNNER RUNNING WAITING KV"


def print_status(models: dict[str, Any]) -> None:
    rows = [
        [name, model["state"], model["queued"], *cells]
        for name, model in models.items()
        for cells in [_cells(replica) for replica in model["replicas"]] or [["-"] * 7]
    ]
    print_table(_HEADINGS.split(), rows)
    for name, model in models.items():
        if model["error"]:
            print(one_line(f"{name}: {model['error']}"))


def _cells(replica: dict[str, Any]) -> list[object]:
    gpus = ",".join(replica["gpu_ids"])
    return [
        replica["id"],
        replica["node"][:8],
        f"{replica['device']} (GPU {gpus})" if gpus else replica["device"],
        replica["runner"],
        replica["running"],
        replica["waiting"],
        f"{replica['kv_blocks_held'] / max(1, replica['kv_blocks']):.0%}",
    ]
