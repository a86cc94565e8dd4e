"""`tokenray check`: what each model would get here, with no Ray started and no weights fetched."""

import shutil
import sys

from serve_app.app import bind, describe_all
from serve_app.catalog import ModelSpec
from serve_app.cli.check_cluster import check_cluster_file, is_cluster_file
from serve_app.cli.tables import print_table
from serve_app.deployments.resources import survey_cluster
from serve_app.errors import SetupError, naming_model
from serve_app.launcher.document import Document
from serve_app.plan import Machine, ModelPlan, plan_model
from serve_app.planning.autoscaling import autoscaling_config
from serve_app.planning.gpu_memory import GIB
from serve_app.planning.machine import available_memory
from serve_app.planning.memory import replica_bytes
from serve_app.runners.registry import BUILT_IN, FUSED, import_runner, runner_name

_COLUMNS = ["MODEL", "RUNNER", "DEVICE", "CONTEXT", "WEIGHTS", "FITS", "TOOLS", "TASK", "MEMORY"]
_VERDICTS = {True: "yes", False: "no", None: "unknown"}


def check(document: Document) -> None:
    """Raises SetupError for a mistake, and for a model that does not fit."""
    if is_cluster_file(document):
        check_cluster_file(document)
        return
    warning = document.exposure_warning()
    if not document.all_args:
        raise SetupError(f"{document.origin} has no application of 'import_path: serve_app:build'")
    plans = _plan_together(document, _this_machine())
    print_table(_COLUMNS, [_row(spec, plan) for spec, plan in plans])
    print("Sizes are estimates for this machine, and leave out the KV cache.")
    if warning:
        print(warning, file=sys.stderr)
    for spec, plan in plans:
        if plan.problem:
            raise SetupError(f"model {spec.card.name!r}: {plan.problem}")


def _plan_together(document: Document, machine: Machine) -> list[tuple[ModelSpec, ModelPlan]]:
    """Each model gets the memory that the `min_replicas` of those before it leave."""
    cluster = survey_cluster()
    gpus = len(machine.gpu_memories)
    if gpus and not cluster.node_gpus:
        cluster = cluster._replace(node_gpus=gpus, total_gpus=gpus)
    plans = []
    for args in document.all_args:
        config, specs = describe_all(args, cluster)
        bind(config, specs)
        for spec in specs:
            replicas = autoscaling_config(spec.config).min_replicas
            with naming_model(spec.card.name):
                plan = plan_model(spec, machine, max(1, replicas))
                _import_plugins(plan)
            if plan.fits and plan.device != "cuda":
                taken = replicas * (plan.weight_bytes or 0)
                machine = machine._replace(free_memory=machine.free_memory - taken)
            plans.append((spec, plan))
    return plans


def _import_plugins(plan: ModelPlan) -> None:
    for path in set(plan.runners) - set(BUILT_IN.values()):
        sys.path.insert(0, "")  # as for a replica
        import_runner(path)


def _row(spec: ModelSpec, plan: ModelPlan) -> list[object]:
    runner = " or ".join(map(runner_name, plan.runners))
    if len(plan.runners) > 1:
        runner += " (decided at load)"
    device = plan.device
    if spec.config.gpu_share:
        split = ", tensor parallel" if spec.config.tensor_parallel else ""
        device += f" (gpu: {spec.config.gpu_share:g}{split})"
    card = spec.card
    weights = _gib(plan.weight_bytes)
    fits = _VERDICTS[plan.fits]
    tools = _tool_format(spec)
    memory = _memory(spec, plan)
    return [card.name, runner, device, card.max_context, weights, fits, tools, card.task, memory]


def _memory(spec: ModelSpec, plan: ModelPlan) -> str:
    if plan.device == "cuda":
        return "its share"  # the KV cache takes all that the weights leave
    imports_torch = plan.runners != [FUSED] or spec.sees_images
    return _gib(plan.weight_bytes and replica_bytes(plan.weight_bytes, imports_torch))


def _gib(size: int | None) -> str:
    return "unknown" if size is None else f"{size / GIB:.2f} GiB"


def _tool_format(spec: ModelSpec) -> str:
    from serve_app.text.encoder import tool_format_name  # brings transformers with it

    try:
        return tool_format_name(spec)
    except SetupError as error:
        print(f"model {spec.card.name!r}: {error}", file=sys.stderr)
        return "unknown"


def _this_machine() -> Machine:
    if not shutil.which("nvidia-smi"):
        return Machine(available_memory())  # without the seconds that torch takes to load
    import torch

    from serve_app.backends.torch.devices import has_float8

    cards = [torch.cuda.get_device_properties(i) for i in range(torch.cuda.device_count())]
    return Machine(available_memory(), [card.total_memory for card in cards], has_float8(cards))
