"""From a float checkpoint and some text to a GPTQ checkpoint."""

import codecs
import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from rich.console import Console
from rich.progress import track
from safetensors.torch import save_file

from serve_app.catalog import describe
from serve_app.config import ModelConfig
from serve_app.engine.config import EngineConfig
from serve_app.errors import SetupError, first_line
from serve_app.planning.machine import available_memory, usable_cores
from serve_app.planning.memory import check_weights_fit, weight_bytes
from serve_app.quantizing.layers import decoder_layers, quantize_layers
from serve_app.quantizing.perplexity import perplexity
from serve_app.quantizing.solver import DAMPING, enter_auto_gptq
from serve_app.text.encoder import Encoder
from serve_app.weights.files import read_json
from serve_app.weights.folder import FolderCheckpoint

_PASSAGE_TOKENS = 512
_HELD_OUT_EVERY = 8
_COPIED = (".json", ".txt", ".jinja", ".model", ".md", "")


def quantize_checkpoint(
    name: str, out: Path, calibration: Path, bits: int, group_size: int, most_tokens: int
) -> tuple[float, float]:
    """Returns the perplexity before and after, on passages that calibration did not see."""
    if bits not in (2, 3, 4, 8):
        raise SetupError(f"--bits is {bits}; it must be 2, 3, 4 or 8")
    if group_size != -1 and (group_size < 32 or group_size % 32):
        raise SetupError(f"--group-size is {group_size}; it must be -1 or a multiple of 32")
    if out.exists() and not (out.is_dir() and not any(out.iterdir())):
        raise SetupError(f"{out} exists already; name a new folder")
    enter_auto_gptq()
    text = _read_text(calibration)
    spec = describe(ModelConfig(source=name))
    folder = spec.files.weights_folder()
    original = FolderCheckpoint(folder, spec.config_json)
    if original.quantized_modules or spec.card.encoder_decoder or spec.sees_images:
        raise SetupError(f"{name} must be a text-only decoder with float weights")
    widened = EngineConfig(name, dtype="float32")
    needed = weight_bytes(widened, spec.config_json, original.tensors.headers)
    check_weights_fit(widened, needed, available_memory())
    Encoder(spec)  # names a missing or broken tokenizer
    length = min(_PASSAGE_TOKENS, spec.card.max_context)
    passages, held_out = _passages(folder, text, length, most_tokens)
    before = perplexity(spec.engine_config, held_out)
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        # Beside `out`, so that one rename makes all of it appear.
        with tempfile.TemporaryDirectory(dir=out.parent, prefix=f".{out.name}-") as scratch:
            unfinished = Path(scratch, "checkpoint")
            unfinished.mkdir()
            _write(unfinished, folder, _solve(folder, passages, bits, group_size), bits, group_size)
            after = perplexity(EngineConfig(str(unfinished), name=str(unfinished)), held_out)
            unfinished.replace(out)
    except OSError as error:
        raise SetupError(f"cannot write {out}: {first_line(error)}") from None
    return before, after


def _read_text(path: Path) -> str:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise SetupError(f"cannot read the calibration text: {first_line(error)}") from None
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return data.decode("utf-16" if wide else "utf-8-sig").replace("\r\n", "\n")
    except UnicodeError:
        raise SetupError(f"{path} is not UTF-8 text") from None


def _passages(
    folder: Path, text: str, length: int, most_tokens: int
) -> tuple[list[list[int]], list[list[int]]]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokens = tokenizer.encode(text[: 16 * most_tokens], verbose=False)[:most_tokens]
    length = min(length, len(tokens) // _HELD_OUT_EVERY)
    if length < 8:
        raise SetupError(f"the calibration text has {len(tokens)} tokens; give some thousands")
    passages = [tokens[i : i + length] for i in range(0, len(tokens) - length + 1, length)]
    held_out = passages[_HELD_OUT_EVERY - 1 :: _HELD_OUT_EVERY]
    del passages[_HELD_OUT_EVERY - 1 :: _HELD_OUT_EVERY]
    return passages, held_out


def _solve(
    original: Path, passages: list[list[int]], bits: int, group_size: int
) -> dict[str, torch.Tensor]:
    transformers.utils.logging.disable_progress_bar()
    torch.set_num_threads(usable_cores())
    model = transformers.AutoModelForCausalLM.from_pretrained(original, dtype=torch.float32)
    layers = quantize_layers(model, passages, bits, group_size)
    shown = track(layers, "Quantizing", len(decoder_layers(model)), console=Console(stderr=True))
    packed = {name: tensors for layer in shown for name, tensors in layer.items()}
    if not packed:
        raise SetupError("it has no linear layer whose sizes are multiples of 32")
    # Tied weights are written once, as transformers does.
    tied = set(dict(model.named_parameters(remove_duplicate=False))) - set(
        dict(model.named_parameters())
    )
    state = {
        name: (tensor.half() if tensor.is_floating_point() else tensor).contiguous()
        for name, tensor in model.state_dict().items()
        if name.rpartition(".")[0] not in packed and name not in tied
    }
    return state | {
        f"{name}.{k}": v for name, tensors in packed.items() for k, v in tensors.items()
    }


def _write(
    folder: Path, original: Path, state: dict[str, torch.Tensor], bits: int, group_size: int
) -> None:
    for path in original.iterdir():
        if path.is_file() and path.suffix in _COPIED and not path.name.endswith(".index.json"):
            shutil.copyfile(path, folder / path.name)
    save_file(state, folder / "model.safetensors", {"format": "pt"})
    settings: dict[str, Any] = {
        "quant_method": "gptq",
        "checkpoint_format": "gptq",
        "bits": bits,
        "group_size": group_size,
        "sym": False,
        "desc_act": True,
        "static_groups": group_size > 0,
        "true_sequential": False,
        "damp_percent": DAMPING,
    }
    config = read_json(folder / "config.json") | {"quantization_config": settings}
    config |= {key: "float16" for key in ("dtype", "torch_dtype") if key in config}
    for name, content in (("config.json", config), ("quantize_config.json", settings)):
        (folder / name).write_text(json.dumps(content, indent=2) + "\n")
    shutil.copymode(folder / "config.json", folder / "model.safetensors")  # it was for us alone
