"""From an entry to a revision that is worth starting: its share, its files and its checks."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from serve_app.catalog import describe
from serve_app.config import Config, ModelConfig, name_clash
from serve_app.errors import SetupError, naming_model
from serve_app.plan import usable_runners
from serve_app.planning.cores import check_cores
from serve_app.planning.eviction import Resources
from serve_app.planning.gpus import Cluster, assign_gpus_beside
from serve_app.registry.revision import Revision, make_revision
from serve_app.weights.storage import pull
from serve_app.weights.transfers import OnProgress

# `gpu: auto` and `max_replicas` are settled from these keys, and into the first three.
_SHARE_KEYS = ("gpu", "device", "autoscaling", "max_batch", "max_queue")


class Site(NamedTuple):
    """Where the models run."""

    cluster: Cluster
    room: Resources
    is_one_machine: bool  # then weights are downloaded before a replica asks for them


def settle(
    entries: Sequence[ModelConfig], served: Mapping[str, Revision], site: Site
) -> list[ModelConfig]:
    """The entries with their shares, in place of any of their names. No other share changes."""
    names = {entry.name for entry in entries}
    others = [revision.spec.config for name, revision in served.items() if name not in names]
    if problem := name_clash([*others, *entries]):
        raise SetupError(problem)
    settled = {
        entry.name: _with_share_of(entry, served[entry.name].spec.config)
        for entry in entries
        if entry.name in served and _asks_the_same(entry, served[entry.name].entry)
    }
    new = [entry for entry in entries if entry.name not in settled]
    for model in assign_gpus_beside(new, [*others, *settled.values()], site.cluster):
        settled[model.name] = model
    check_cores([*others, *settled.values()], site.room.cpus)
    return [settled[entry.name] for entry in entries]


def prepare(
    entry: ModelConfig,
    settled: ModelConfig,
    config: Config,
    site: Site,
    on_progress: OnProgress | None,
) -> Revision:
    """It blocks. Without `on_progress`, no weights are downloaded."""
    spec = describe(settled, config.runners, config.limits)
    with naming_model(entry.name):
        usable_runners(spec)  # which refuses before the download
        if on_progress and site.is_one_machine:
            draft = [spec.draft.files] if spec.draft else []
            for files in (spec.files, *draft, *spec.adapters.values()):
                pull(files, on_progress)
    return make_revision(entry, spec, site.room)


def _asks_the_same(entry: ModelConfig, earlier: ModelConfig) -> bool:
    return all(getattr(entry, key) == getattr(earlier, key) for key in _SHARE_KEYS)


def _with_share_of(entry: ModelConfig, settled: ModelConfig) -> ModelConfig:
    return entry.model_copy(update={key: getattr(settled, key) for key in _SHARE_KEYS})
