"""`tokenray status`: a server's /status as a table, with a row for each replica."""

from typing import Any

from serve_app.cli.tables import one_line, print_table

_MODEL_HEADINGS = ["MODEL", "STATE", "QUEUED"]
_REPLICA_HEADINGS = ["REPLICA", "NODE", "DEVICE", "RUNNER", "RUNNING", "WAITING", "KV"]


def print_status(models: dict[str, Any]) -> None:
    rows = []
    for name, model in models.items():
        model_cells = [name, model["state"], model["queued"]]
        for replica in model["replicas"]:
            rows.append(model_cells + _replica_cells(replica))
        if not model["replicas"]:
            rows.append(model_cells + ["-"] * len(_REPLICA_HEADINGS))
    print_table(_MODEL_HEADINGS + _REPLICA_HEADINGS, rows)
    for name, model in models.items():
        if model["error"]:
            print(one_line(f"{name}: {model['error']}"))


def _replica_cells(replica: dict[str, Any]) -> list[object]:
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
