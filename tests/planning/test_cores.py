import pytest

from serve_app.errors import SetupError
from serve_app.planning.cores import check_cores, place_frontend
from tests.support.planning import ASLEEP, parsed

MARKED = {"tokenray_frontend": 1, "CPU": 6}


def test_cores_that_a_laptop_lacks_are_refused():
    check_cores(parsed([{}, {}, {}, {"cpus": 2} | ASLEEP, {"cpus": 2} | ASLEEP]), cores=2)
    with pytest.raises(SetupError, match="'cpus: 3', but this machine has 2"):
        check_cores(parsed([{"cpus": 3}]), cores=2)
    with pytest.raises(SetupError, match="min_replicas need 3 cpus together"):
        check_cores(parsed([{"cpus": 1}, {"cpus": 2}]), cores=2)


@pytest.mark.parametrize(
    ("nodes", "frontend"),
    [
        ([], ("head", 4, 1)),
        ([{"head": 1}, {"CPU": 64}], ("head", 4, 1)),
        ([{"head": 1, "CPU": 2}, {"CPU": 64}], ("head", 2, 1)),
        ([{"head": 1, "CPU": 2}, MARKED, MARKED], ("tokenray_frontend", 12, 2)),
        ([{"head": 1, "tokenray_frontend": 1}], ("tokenray_frontend", 4, 1)),
    ],
)
def test_the_frontend_goes_to_marked_nodes_or_else_the_head(nodes, frontend):
    assert place_frontend(nodes, head_resource="head", machine_cores=4) == frontend
