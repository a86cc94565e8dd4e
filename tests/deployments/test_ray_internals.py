"""Only the two `ray_internals` may use what Ray does not make public."""

import ast
from pathlib import Path

import pytest
from ray.serve.request_router import RequestRouter

import serve_app
from serve_app.deployments import ray_internals

PACKAGE = Path(serve_app.__file__).parent
PUBLIC_MODULES = {
    "ray",
    "ray.exceptions",
    "ray.serve",
    "ray.serve.config",
    "ray.serve.exceptions",
    "ray.serve.grpc_util",
    "ray.serve.handle",
    "ray.serve.metrics",
    "ray.serve.request_router",
    "ray.serve.schema",
}
# Ways to Serve's own actors, and to Ray's worker, whose names have no underscore to warn of them.
BACK_DOORS = {"get_actor", "worker", "context", "scripts", "__ray_call__"}
NAMED_TUPLE_METHODS = {"_replace", "_asdict"}


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def imported_modules(node):
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    return [node.module or ""] if isinstance(node, ast.ImportFrom) else []


def ray_modules(node):
    return {name for name in imported_modules(node) if name.partition(".")[0] == "ray"}


def is_private_use(node):
    if modules := ray_modules(node):
        names = [alias.name for alias in node.names]
        hidden = any(is_private(name) or name in BACK_DOORS for name in names)
        return hidden or not modules <= PUBLIC_MODULES
    match node:
        case ast.Attribute(value=ast.Name("os"), attr="_exit"):  # Python's own, and public
            return False
        case ast.Attribute(value=ast.Name("self"), attr=name) | ast.FunctionDef(name=name):
            return is_private(name) and hasattr(RequestRouter, name)
        case ast.AsyncFunctionDef(name=name):
            return is_private(name) and hasattr(RequestRouter, name)
        case ast.Attribute(attr=name):
            return name in BACK_DOORS or (is_private(name) and name not in NAMED_TUPLE_METHODS)
        case ast.keyword(arg=str(name)):
            return is_private(name)
        case ast.Constant(value=str(text)):
            return "__internal_" in text
    return False


def private_uses(source):
    return [node.lineno for node in ast.walk(ast.parse(source)) if is_private_use(node)]


def handles_rays_objects(path):
    """import-linter keeps Ray out of the rest, whose private names are other libraries'."""
    nodes = ast.walk(ast.parse(path.read_text()))
    return path.parent.name in ("deployments", "launcher") or any(map(ray_modules, nodes))


def test_two_modules_hold_every_private_use_of_ray():
    paths = filter(handles_rays_objects, PACKAGE.rglob("*.py"))
    found = {path: lines for path in paths if (lines := private_uses(path.read_text()))}
    assert set(found) == {
        PACKAGE / part / "ray_internals.py" for part in ("deployments", "launcher")
    }


@pytest.mark.parametrize(
    "source",
    [
        "import ray._private.worker",
        "from ray.serve.context import get_replica_context",
        "from ray.serve import _run",
        "from ray.serve import scripts",
        "client._controller.get_proxies.remote()",
        "handle.options(_by_reference=True)",
        "ray.get_actor(name)",
        "proxy.__ray_call__.remote(print)",
        "async def _choose_replica_for_request(self): ...",
        "head = 'node:__internal_head__'",
    ],
)
def test_the_check_sees_each_kind_of_private_use(source):
    assert private_uses(source) == [1]


def test_ray_still_has_the_methods_that_the_router_overrides():
    """If one were renamed, Ray would route by itself, and nothing would say so."""
    methods = {
        name for name, value in vars(ray_internals.QueueingRouter).items() if callable(value)
    }
    assert methods - set(dir(RequestRouter)) == {"wait_for_replica", "on_accepted"}
