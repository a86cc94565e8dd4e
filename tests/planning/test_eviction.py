"""Who leaves so that another can start."""

import math

import pytest

from serve_app.planning.eviction import TURN_S, Claim, Resources, plan_turns

ROOM = Resources(gpus=1, cpus=math.inf, memory=10)
LONG = 2 * TURN_S


def idle(key, seconds, memory=5, gpus=0, **more):
    return Claim(key, Resources(gpus, 0, memory), idle_s=seconds, held_s=LONG, **more)


def busy(key, held_s=LONG, memory=5, **more):
    return Claim(key, Resources(memory=memory), held_s=held_s, **more)


def waiting(key, seconds=0.0, memory=5, gpus=0, **more):
    return Claim(key, Resources(gpus, 0, memory), waited_s=seconds, **more)


@pytest.mark.parametrize(
    ("claims", "start", "close"),
    [
        pytest.param([idle("a", 9), waiting("w")], "w", "", id="there is room"),
        pytest.param([idle("a", 1), idle("b", 9), waiting("w")], "", "b", id="least recently used"),
        pytest.param([idle("a", 1), idle("b", 9), waiting("w", memory=9)], "", "ab", id="two go"),
        pytest.param(
            [idle("a", 9, memory=1), idle("b", 1, memory=9), waiting("w")],
            "",
            "b",
            id="one whose leaving would not help stays",
        ),
        pytest.param(
            [idle("a", 9, memory=1), idle("b", 1, 0, gpus=0.6), waiting("w", 0, 0, gpus=0.6)],
            "",
            "b",
            id="only what is short counts",
        ),
        pytest.param([busy("a"), idle("b", 0), waiting("w", LONG)], "", "b", id="idle before busy"),
        pytest.param([busy("a"), busy("b"), waiting("w", 1)], "", "", id="a short wait"),
        pytest.param([busy("a", 1), busy("b", 2), waiting("w", LONG)], "", "", id="a short turn"),
        pytest.param([busy("a", 99), busy("b"), waiting("w", LONG)], "", "a", id="a turn is over"),
        pytest.param(
            [idle("a", 9, may_leave=False), idle("b", 1), waiting("w")], "", "b", id="min_replicas"
        ),
        pytest.param(
            [idle("a", 9), idle("b", 1, is_leaving=True), waiting("w")],
            "",
            "b",
            id="one that is leaving suffices",
        ),
        pytest.param([idle("a", 9), waiting("v", 1), waiting("w", 2)], "w", "a", id="first come"),
        pytest.param(
            [busy("a", 1), waiting("v", 2, memory=10), waiting("w", 1)],
            "",
            "",
            id="a small one does not starve a large one",
        ),
        pytest.param([idle("a", 9, replicas=2), waiting("w")], "", "a", id="each replica counts"),
        pytest.param([idle("a", 9), waiting("w", memory=99)], "", "a", id="too large: all leave"),
        pytest.param([waiting("w", memory=99)], "w", "", id="and then it may try"),
        pytest.param(
            [idle("a", 9, 0, gpus=0.2), idle("b", None, 0, gpus=0.5, is_unplaced=True)],
            "",
            "a",
            id="Ray finds no place for what fits",
        ),
    ],
)
def test_turns(claims, start, close):
    assert plan_turns(claims, ROOM) == (list(start), set(close))
