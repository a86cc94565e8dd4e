from serve_app.cli.status import print_status


def test_each_replica_has_a_row_and_so_has_a_model_with_none(capsys):
    replica = {"node": "0123456789", "device": "cpu", "gpu_ids": [], "runner": "fused"}
    replica |= {"running": 3, "waiting": 1, "kv_blocks_held": 5, "kv_blocks": 20}
    replicas = [replica | {"id": "r1"}, replica | {"id": "r2"}]
    print_status(
        {
            "pair": {"state": "ready", "queued": 2, "error": None, "replicas": replicas},
            "bad": {"state": "failed", "queued": 0, "error": "no weights", "replicas": []},
        }
    )
    assert [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()] == [
        "MODEL STATE QUEUED REPLICA NODE DEVICE RUNNER RUNNING WAITING KV",
        "pair ready 2 r1 01234567 cpu fused 3 1 25%",
        "pair ready 2 r2 01234567 cpu fused 3 1 25%",
        "bad failed 0 - - - - - - -",
        "bad: no weights",
    ]
