"""From a model's description to an engine that is ready to serve."""

import gc
import sys

from serve_app.backends.context import LoadContext
from serve_app.description import ModelDescription
from serve_app.engine.config import EngineConfig
from serve_app.engine.core import Engine
from serve_app.engine.draft_model import ModelDrafter
from serve_app.engine.ngrams import NgramDrafter
from serve_app.engine.pooling_engine import PoolingEngine
from serve_app.engine.row_costs import RowCosts
from serve_app.engine.runner import Runner
from serve_app.engine.self_test import ModelFailedError
from serve_app.engine.speculation import Speculator
from serve_app.errors import SetupError, UnsupportedError, first_line
from serve_app.kernels.cpu.team import Team
from serve_app.plan import Machine, check_float8, loaded_size, plan_model, usable_runners
from serve_app.planning.machine import available_memory, thread_count
from serve_app.runners.registry import import_runner, refusal
from serve_app.weights.checkpoint import Checkpoint
from serve_app.weights.folder import FolderCheckpoint
from serve_app.weights.gguf.files import GgufFiles
from serve_app.weights.lora import read_adapter

_DRAFT_CACHE_TOKENS = 16384
_MIN_DRAFT_COST = 0.05  # however small a model is, its step has Python and sampling in it


def load_engine(description: ModelDescription) -> Engine:
    config = description.engine_config
    machine = _survey_machine(config)
    check_float8(config, machine)  # before the download
    context = open_model(description)
    draft = description.used_draft
    if draft:
        draft.files.weights_folder()  # so that the plan knows its size
    plan = plan_model(description, machine)
    if plan.problem:
        raise SetupError(plan.problem)
    # A draft model comes first, since on a GPU the model's cache takes all that is left.
    drafter = _load_draft(draft, description) if draft else None
    engine = _tested_engine(plan.runners, context)
    if not engine.runner.cache_spec.can_undo_step:
        if drafter:
            raise SetupError(f"the {engine.runner.name} runner cannot use a 'draft'; leave it out")
    elif config.speculate and not description.pooling:
        # Recalled drafts are short, and worth less to a GPU than running a step ahead is.
        ngrams = NgramDrafter(recalls=not engine.runner.can_overlap)
        engine.speculator = Speculator(drafter or ngrams, _first_row_costs(config))
    return engine


def open_model(description: ModelDescription, max_cache_tokens: int = sys.maxsize) -> LoadContext:
    """Fetch its weights and adapters, and start its threads."""
    config = description.engine_config
    checkpoint = _open_checkpoint(description)
    adapters = {
        name: read_adapter(files.weights_folder()) for name, files in description.adapters.items()
    }
    team = Team(thread_count(config))
    return LoadContext(
        config, description.card, checkpoint, adapters, team, max_cache_tokens, description.pooling
    )


def _open_checkpoint(description: ModelDescription) -> Checkpoint:
    files = description.files
    if isinstance(files, GgufFiles):
        from serve_app.weights.gguf.checkpoint import GgufCheckpoint  # brings `gguf` with it

        return GgufCheckpoint(files, description.config_json)
    return FolderCheckpoint(files.weights_folder(), description.config_json)


def _survey_machine(config: EngineConfig) -> Machine:
    if config.device == "cpu":
        return Machine(available_memory())
    from serve_app.backends.torch import devices  # brings torch with it

    gpus = devices.open_devices(config)
    if config.device == "mps":  # a Mac's GPU has main memory, up to a limit of its own
        return Machine(gpus.totals[0])
    # A rank opens only its own GPU. The others of a node are like it.
    return Machine(available_memory(), gpus.totals * config.rank_count, gpus.has_float8)


def _load_draft(draft: ModelDescription, target: ModelDescription) -> ModelDrafter:
    try:
        engine = _tested_engine(usable_runners(draft), open_model(draft, _DRAFT_CACHE_TOKENS))
    except SetupError as error:
        raise SetupError(f"its draft {draft.card.name!r}: {error}") from None
    if not engine.runner.cache_spec.can_undo_step:
        raise SetupError(f"its draft {draft.card.name!r} needs the fused or the paged runner")
    cost = (loaded_size(draft) or 0) / (loaded_size(target) or 1)
    return ModelDrafter(engine.runner, draft.engine_config.max_batch, max(_MIN_DRAFT_COST, cost))


def _tested_engine(runners: list[str], context: LoadContext) -> Engine:
    runner = _first_able(runners, context)
    if not context.pooling:
        engine = Engine(runner, context.config.max_batch)
    elif runner.pooler:
        engine = PoolingEngine(runner, context.config.max_batch, runner.pooler)
    else:
        raise SetupError(f"the {runner.name} runner cannot {context.card.task}")
    try:
        engine.self_test()  # also compiles or loads the kernels, which no request should wait for
    except ModelFailedError as error:
        raise SetupError(f"it fails on its first token: {error}") from error
    return engine


def _first_able(runners: list[str], context: LoadContext) -> Runner:
    for path in runners:
        runner_class = import_runner(path)
        try:
            runner: Runner = runner_class(context)
        except MemoryError as error:
            raise SetupError(f"it ran out of memory while loading: {first_line(error)}") from error
        except UnsupportedError as error:
            last_refusal = refusal(context.card.name, path, error)
        else:
            return runner
        gc.collect()  # the weights that it had loaded
    raise last_refusal


def _first_row_costs(config: EngineConfig) -> RowCosts:
    """Estimates, which the engine corrects as it runs."""
    if config.device == "cpu":
        return RowCosts(memory_bound_rows=3, memory_bound=0.1, compute_bound=0.18, max_rows=16)
    # A GPU's memory for sampling is set aside for `max_batch` rows.
    max_rows = min(64, config.max_batch)
    return RowCosts(memory_bound_rows=32, memory_bound=0.02, compute_bound=0.03, max_rows=max_rows)
