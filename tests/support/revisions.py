"""Revisions and sites, for what decides about models without loading them."""

import math
from types import SimpleNamespace

from serve_app.config import Limits, ModelConfig
from serve_app.planning.eviction import Resources
from serve_app.planning.gpus import Cluster
from serve_app.registry.preparing import Site
from serve_app.registry.revision import Revision

ONE_MACHINE = Site(Cluster(0, 0), Resources(0, math.inf, math.inf), is_one_machine=True)


def revision(key, min_replicas=0, **need):
    entry = ModelConfig(source=key)
    spec = SimpleNamespace(limits=Limits())
    return Revision(key, entry, spec, Resources(**need), min_replicas, bool(min_replicas), {})
