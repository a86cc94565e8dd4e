"""Bundles on Ray: a replica sends them to an ingress, and an ingress to a proxy."""

from collections.abc import Callable
from functools import cache, lru_cache

import ray

from serve_app.deployments import ray_internals
from serve_app.routing.bundles import Address, Bundler, Inbox, Numbered, Outbox, deliver


def address_of(inbox: Inbox) -> Address:
    return Address(_own_name(), inbox.id)


def outbox_to(address: Address, send_directly: Callable[[list[Numbered]], object]) -> Outbox:
    return Outbox(_bundler(address.actor_name), address.inbox, send_directly)


@cache
def _own_name() -> str:
    return ray.get_runtime_context().get_actor_name() or ""


@lru_cache(maxsize=256)
def _bundler(actor_name: str) -> Bundler:
    return Bundler(ray_internals.RemoteFunction(actor_name, deliver))
