import re
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from serve_app.config import ModelConfig
from serve_app.errors import SetupError
from serve_app.planning.autoscaling import (
    autoscaling_config,
    frontend_autoscaling,
    must_fit_together,
)
from tests.support.planning import ASLEEP, parsed


def scaling(**keys):
    [model] = parsed([{"max_batch": 4, "max_queue": 4, "autoscaling": keys}])
    return autoscaling_config(model)


def test_the_defaults_are_those_in_the_manual():
    assert scaling(min_replicas=3).max_replicas == 3
    elastic = scaling(max_replicas=2, downscale_delay_s=7)
    assert (elastic.min_replicas, elastic.target_ongoing_requests) == (1, 2)
    assert (elastic.upscale_delay_s, elastic.downscale_delay_s) == (1, 7)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"max_replicas": 2, "target_ongoing_requests": 8}, "must be below 8"),
        ({"max_replica": 2}, "did you mean 'max_replicas'?"),
        ({"min_replicas": -1}, "autoscaling: min_replicas: "),
        ({"min_replicas": 3, "max_replicas": 2}, "autoscaling: max_replicas (2) must be"),
    ],
)
def test_what_could_not_work_is_refused(keys, message):
    with pytest.raises(SetupError, match=re.escape(message)):
        scaling(**keys)


def test_each_sleeper_must_fit_beside_those_that_always_run_but_not_beside_the_others():
    models = parsed([{"autoscaling": {"min_replicas": 2}}, ASLEEP, ASLEEP])
    names = [[model.name for model in replicas] for _, replicas in must_fit_together(models)]
    assert names == [["m0", "m0"], ["m0", "m0", "m1"], ["m0", "m0", "m2"]]


@pytest.mark.parametrize(("cores", "replicas"), [(2, 1), (7, 1), (16, 4)])
def test_the_frontend_grows_to_a_replica_for_every_four_cores(cores, replicas):
    assert frontend_autoscaling(cores, nodes=1, target_requests=4).max_replicas == replicas


def test_each_frontend_node_has_a_replica_however_few_its_cores():
    config = frontend_autoscaling(cores=6, nodes=3, target_requests=4)
    assert (config.min_replicas, config.max_replicas) == (3, 3)


def test_threads_can_make_configs_at_once():
    model = ModelConfig(source="m")
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool:
            configs = list(pool.map(autoscaling_config, [model] * 100))
    finally:
        sys.setswitchinterval(interval)
    assert {config.min_replicas for config in configs} == {1}
