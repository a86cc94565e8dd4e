"""Which GPUs each model asks Ray for, and how far it may grow."""

import math
import re

import pytest

from serve_app.errors import SetupError
from serve_app.planning.autoscaling import autoscaling_config
from serve_app.planning.gpu_memory import GIB
from serve_app.planning.gpus import Cluster, assign_gpus, assign_gpus_beside
from tests.support.planning import ASLEEP, parsed

CPU, MAC = (0, "cpu"), (0, "mps")


def assigned(models, cluster):
    return [(m.gpu_share, m.compute_device) for m in assign_gpus(parsed(models), cluster)]


@pytest.mark.parametrize(
    ("models", "cluster", "want"),
    [
        ([{}, {}], Cluster(0, 0), [CPU, CPU]),
        ([{}, {"gpu": 0}, {"device": "cpu"}], Cluster(0, 0, is_mac=True), [MAC, CPU, CPU]),
        ([{}, {}], Cluster(1, math.inf), [(1, "cuda")] * 2),
        ([{}, {}, {}], Cluster(1, 1), [(0.33, "cuda")] * 3),
        ([{"autoscaling": {"min_replicas": 4}}], Cluster(2, 2), [(0.5, "cuda")]),
        ([{"gpu": 2, "gpu_split": [17.6, 18.9]}, {}], Cluster(2, 2), [(2, "cuda"), CPU]),
        ([{"gpu": 4, "tensor_parallel": True}], Cluster(4, 4), [(4, "cuda")]),
        ([{"gpu": 4, "tensor_parallel": True, "device": "cpu"}], Cluster(0, 0), [CPU]),
        ([{"gpu": 0.5, "device": "cpu"}, {}], Cluster(2, 2), [(0.5, "cpu"), (1, "cuda")]),
    ],
)
def test_auto_leaves_nothing_pending(models, cluster, want):
    assert assigned(models, cluster) == want


@pytest.mark.parametrize(
    ("model", "cluster", "message"),
    [
        ({"device": "cuda"}, Cluster(0, 0), "'m0': it asks for 'gpu: 1', but no node has more"),
        ({"gpu": 4}, Cluster(2, math.inf), "no node has more than 2 GPUs"),
        ({"gpu": 0.25, "autoscaling": {"min_replicas": 5}}, Cluster(1, 1), "need 1.25 GPUs"),
        ({"gpu_split": [1, 2, 3]}, Cluster(4, 4), "gpu_split has 3 budgets, so it needs 'gpu: 3'"),
        ({"tensor_parallel": True}, Cluster(4, 4), "tensor_parallel needs 'gpu: 2' or more"),
        ({"gpu": 1, "device": "mps"}, Cluster(1, 1), "leave 'gpu' out"),
    ],
)
def test_what_cannot_be_had_is_refused(model, cluster, message):
    with pytest.raises(SetupError, match=re.escape(message)):
        assigned([model], cluster)


@pytest.mark.parametrize(
    ("models", "gpus", "message"),
    [
        ([{"gpu": 0.6}, {"gpu": 0.7}, {"gpu": 0.6}], 2, "min_replicas need 3 GPUs"),
        ([{"gpu": 0.4, "autoscaling": {"min_replicas": 5}}], 2, "need 2.5 GPUs"),
        ([{"gpu": 0.5}, {"gpu": 1} | ASLEEP], 1, "one replica of 'm1' and the others'"),
    ],
)
def test_shares_that_add_up_but_do_not_pack_are_refused(models, gpus, message):
    with pytest.raises(SetupError, match=re.escape(message)):
        assigned(models, Cluster(gpus, gpus))


@pytest.mark.parametrize(
    ("models", "cluster", "most"),
    [
        ([{}], Cluster(0, 0), [1]),
        ([{}], Cluster(4, 4), [4]),
        ([{"gpu": 0.4}], Cluster(2, 2), [4]),
        ([{}, ASLEEP], Cluster(4, 4), [2, 2]),
        ([{"gpu": 1} | ASLEEP] * 2, Cluster(1, 1), [1, 1]),
        ([{"autoscaling": {"max_replicas": 2}}, {}], Cluster(1, math.inf), [2, 64]),
    ],
)
def test_gpu_models_may_grow_into_what_the_cluster_can_give(models, cluster, most):
    models = assign_gpus(parsed(models), cluster)
    assert [autoscaling_config(model).max_replicas for model in models] == most


@pytest.mark.parametrize(
    ("running", "new", "share"),
    [({"gpu": 1}, {}, 1), ({"gpu": 2}, {}, 0), ({"gpu": 2} | ASLEEP, ASLEEP, 1), ({}, {}, 1)],
    ids=["a GPU is left", "none is", "sleepers take turns", "auto was settled as the CPU"],
)
def test_a_model_that_joins_gets_what_the_others_leave(running, new, share):
    first, second = parsed([running, new])
    [joined] = assign_gpus_beside([second], [first], Cluster(2, 2))
    assert joined.gpu_share == share


@pytest.mark.parametrize(
    ("model", "card_gib", "max_batch"),
    [
        ({}, 79.6, 256),  # an H100, as its driver reports it
        ({"max_batch": "auto"}, 44.4, 128),  # an L40S
        ({}, 22.0, 64),  # an L4
        ({}, 14.6, 32),  # a T4
        ({}, 0, 64),  # not known
        ({"gpu": 0.5}, 79.6, 128),
        ({"gpu": 2}, 22.0, 64),
        ({"max_batch": 32}, 79.6, 32),
        ({"gpu": 0}, 79.6, 32),
        ({"gpu": 1, "device": "cpu"}, 79.6, 32),
    ],
)
def test_a_batch_is_sized_to_its_card_unless_it_is_stated(model, card_gib, max_batch):
    [settled] = assign_gpus(parsed([model]), Cluster(2, 2, gpu_memory=int(card_gib * GIB)))
    assert settled.max_batch == max_batch
    assert autoscaling_config(settled).target_ongoing_requests == max_batch // 2
