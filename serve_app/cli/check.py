"""`tokenray check`: what each model would get here, with no Ray started and no weights fetched."""

import shutil
import sys
from contextlib import suppress

import huggingface_hub

from serve_app.app import bind, describe_all
from serve_app.catalog import ModelSpec
from serve_app.cli.tables import print_table
from serve_app.deployments.autoscaling import autoscaling_config
from serve_app.deployments.gpus import survey_cluster
from serve_app.errors import SetupError, UnsupportedError, naming_model
from serve_app.launcher.document import Document
from serve_app.runners.budget import Stored, available_memory
from serve_app.runners.fused.architecture import Architecture
from serve_app.runners.gpu.plan import GIB, place_layers
from serve_app.runners.registry import BUILT_IN, import_runner
from serve_app.weights.checkpoint import read_json
from serve_app.weights.gptq import GptqSettings
from serve_app.weights.tensors import Tensors

_FLOAT_BYTES = {"F32": 4, "F16": 2, "BF16": 2}


def check(document: Document) -> None:
    """Raises SetupError for a mistake, and for a model that does not fit."""
    warning = document.exposure_warning()
    if not document.all_args:
        raise SetupError(f"{document.origin} has no application of 'import_path: serve_app:build'")
    gpus, cluster = _gpu_memories(), survey_cluster()
    if gpus and not cluster.node_gpus:
        cluster = cluster._replace(node_gpus=len(gpus), total_gpus=len(gpus))
    rows, problems, free = [], [], available_memory()
    for args in document.all_args:
        config, specs = describe_all(args, cluster)
        bind(config, specs)
        for spec in specs:
            with naming_model(spec.card.name):
                runner, size = _runner(spec), weight_bytes(spec)
            fits, device = "unknown", spec.config.compute_device
            try:
                if size is not None and device != "cuda":
                    free, fits = _take_memory(spec, size, free), "yes"
                elif size is not None and len(gpus) >= spec.config.gpu_share:
                    _place_on_gpus(spec, size, gpus)
                    fits = "yes"
            except SetupError as error:
                problems.append(f"model {spec.card.name!r}: {error}")
                fits = "no"
            share = f" (gpu: {spec.config.gpu_share:g})" if spec.config.gpu_share else ""
            shown = "unknown" if size is None else f"{size / GIB:.2f} GiB"
            rows.append(
                [spec.card.name, runner, device + share, spec.card.max_context, shown, fits]
            )
    print_table(["MODEL", "RUNNER", "DEVICE", "CONTEXT", "WEIGHTS", "FITS"], rows)
    print("Sizes are estimates for this machine, and leave out the KV cache.")
    if warning:
        print(warning, file=sys.stderr)
    if problems:
        raise SetupError(problems[0])


def weight_bytes(spec: ModelSpec) -> int | None:
    """Once loaded, with those of its draft. None if they are neither here nor told by the hub."""
    stored = _stored(spec)
    draft = weight_bytes(spec.draft) if spec.draft else 0
    if stored is None or draft is None:
        return None
    return stored.loaded_bytes(spec.config) + draft


def _stored(spec: ModelSpec) -> Stored | None:
    checkpoint, folder = spec.checkpoint, spec.checkpoint.folder()
    try:
        return Stored.of(Tensors(folder, GptqSettings.read(folder).base_name))
    except SetupError:
        if checkpoint.commit is None:
            raise
    with suppress(Exception):  # the hub raises many kinds, and none makes the config wrong
        headers = huggingface_hub.get_safetensors_metadata(
            checkpoint.source, revision=checkpoint.commit
        )
        infos = [info for file in headers.files_metadata.values() for info in file.tensors.values()]
        floats = [info for info in infos if info.dtype in _FLOAT_BYTES]
        return Stored(
            sum(end - start for start, end in (info.data_offsets for info in infos)),
            sum(info.parameter_count for info in floats),
            sum(info.parameter_count * _FLOAT_BYTES[info.dtype] for info in floats),
        )
    return None


def _runner(spec: ModelSpec) -> str:
    [first, *others] = spec.runners
    if first == BUILT_IN["fused"]:
        try:
            if spec.config.compute_device != "cpu":
                raise UnsupportedError("it computes on a CPU only")
            Architecture.from_config(read_json(spec.checkpoint.folder() / "config.json"))
            return "fused"
        except UnsupportedError as error:
            if not others:
                raise SetupError(f"the fused runner cannot serve it: {error}") from None
        if spec.card.encoder_decoder or spec.sees_images:
            return "generic"
        return "paged or generic (decided at load)"
    names = {path: name for name, path in BUILT_IN.items()}
    if first not in names:
        sys.path.insert(0, "")  # as for a replica
        import_runner(first)
    return names.get(first, first)


def _take_memory(spec: ModelSpec, size: int, free: int) -> int:
    replicas = autoscaling_config(spec.config).min_replicas
    if (needed := size * max(1, replicas)) > free:
        raise SetupError(f"its weights need {needed / GIB:.1f} GiB, but {free / GIB:.1f} are left")
    return free - size * replicas


def _place_on_gpus(spec: ModelSpec, size: int, gpus: list[int]) -> None:
    share, layers = spec.config.gpu_share, 100  # only loading tells the real layers' sizes
    totals = gpus[: max(1, int(share))]
    place_layers([size // layers] * layers, 0, totals, share, spec.config.gpu_split)


def _gpu_memories() -> list[int]:
    if not shutil.which("nvidia-smi"):
        return []  # without the seconds that torch takes to load
    import torch

    count = torch.cuda.device_count()
    return [torch.cuda.get_device_properties(index).total_memory for index in range(count)]
