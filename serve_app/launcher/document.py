"""A Serve config as plain data: read from a file or made from flags, and then checked."""

import copy
import difflib
import locale
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml
from pydantic import BaseModel, ValidationError

from serve_app.config import parse_config, unknown_key
from serve_app.errors import SetupError, invalid_value
from serve_app.keys import exposure_warning

if TYPE_CHECKING:
    from ray.serve.schema import ServeDeploySchema

# A link to serve_config.yaml, which a wheel copies.
_DEFAULT = Path(__file__).with_name("default.yaml")
_WEIGHTS_SUFFIXES = (".safetensors", ".gguf", ".bin", ".pt")


@dataclass(frozen=True)
class Flags:
    """The config keys that command-line flags set, by where they go. None sets nothing."""

    http_options: Mapping[str, Any] = field(default_factory=dict)
    args: Mapping[str, Any] = field(default_factory=dict)
    model: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Document:
    """The YAML document of a Serve config, and where it came from."""

    content: dict[str, Any]
    origin: str  # for messages
    reload_keys: Mapping[str, Any] = field(default_factory=dict)  # how to read it again

    @classmethod
    def load(cls, targets: Sequence[str], flags: Flags) -> "Document":
        """`targets` are one config file, or the models for the default config to serve."""
        files = [target for target in targets if _is_config(target)]
        if files and len(targets) > 1:
            raise SetupError(f"{files[0]} is a config, so name no other config or model with it")
        if files:
            path = Path(files[0]).expanduser()
            reload_keys = {"config_file": str(path.absolute()), "model_flags": _given(flags.model)}
            document = cls(_read(path), files[0], reload_keys)
        else:
            document = cls(_read(_DEFAULT), origin="the flags")
            if targets:
                document.all_args[0]["models"] = [{"source": source} for source in targets]
        _set(document.content, "http_options", flags.http_options)
        for args in document.all_args:
            args.update(_given(flags.args))
            for model in _mappings(args.get("models")):
                model.update(_given(flags.model))
        return document

    @property
    def all_args(self) -> list[dict[str, Any]]:
        """The `args` of each application that is Tokenray. A config may hold others too."""
        all_args = [application.get("args") for application in self._applications]
        return [args if isinstance(args, dict) else {} for args in all_args]

    @property
    def application_names(self) -> list[str]:
        return [application.get("name", "default") for application in self._applications]

    @property
    def _applications(self) -> list[dict[str, Any]]:
        return [
            application
            for application in _mappings(self.content.get("applications"))
            if str(application.get("import_path")).replace(":", ".") == "serve_app.build"
        ]

    def reloadable(self) -> "Document":
        """With the keys that `tokenray reload` needs."""
        document = copy.deepcopy(self)
        for args in document.all_args:
            args.update(self.reload_keys)
        return document

    def common_variables(self) -> dict[str, str] | None:
        """The variables of every `runtime_env`, if all are alike and only Serve's settings."""
        if len(self._applications) != len(self.content.get("applications") or ()):
            return None  # another application's code may have a `runtime_env` of its own
        runtime_envs = [section.get("runtime_env") or {} for section in self.runtime_env_sections]
        first = runtime_envs[0]
        variables = first.get("env_vars") if isinstance(first, dict) else None
        if any(runtime_env != {"env_vars": variables} for runtime_env in runtime_envs):
            return None
        if (
            not isinstance(variables, dict)
            or "runtime_env" in self.without_runtime_envs().as_yaml()
        ):
            return None  # the second is a deployment's own
        is_plain = all(
            str(name).startswith("RAY_SERVE_") and isinstance(value, str) and "${" not in value
            for name, value in variables.items()
        )
        return variables if is_plain else None

    def without_runtime_envs(self) -> "Document":
        document = copy.deepcopy(self)
        for section in document.runtime_env_sections:
            section.pop("runtime_env", None)
        return document

    @property
    def runtime_env_sections(self) -> list[dict[str, Any]]:
        controller = _mappings([self.content.get("controller_options")]) or [{}]
        return controller + _mappings(self.content.get("applications"))

    def validated(self) -> "ServeDeploySchema":
        from ray.serve import schema

        self._refuse_typos(self.content, schema.ServeDeploySchema)
        self._refuse_typos(self.content.get("http_options"), schema.HTTPOptionsSchema)
        self._refuse_typos(self.content.get("grpc_options"), schema.gRPCOptionsSchema)
        for application in _mappings(self.content.get("applications")):
            self._refuse_typos(application, schema.ServeApplicationSchema)
        try:
            return schema.ServeDeploySchema.model_validate(self.content)
        except ValidationError as error:
            message = invalid_value(self.origin, error)
            raise SetupError(" ".join(message.split())) from None  # Ray's may span lines

    def exposure_warning(self) -> str | None:
        """Also raises SetupError for keys that cannot be read."""
        schema = self.validated()
        # Ray's gRPC proxy listens on every interface, whatever the host.
        host = "" if schema.grpc_options.grpc_servicer_functions else schema.http_options.host
        warnings = [exposure_warning(host, parse_config(args)) for args in self.all_args]
        return next(filter(None, warnings), None)

    def as_yaml(self) -> str:
        unicode = locale.getpreferredencoding().lower() == "utf-8"  # elsewhere, YAML's escapes
        return yaml.dump(self.content, Dumper=_Dumper, sort_keys=False, allow_unicode=unicode)

    def _refuse_typos(self, section: Any, schema: type[BaseModel]) -> None:
        """Ray ignores unknown keys, so a misspelt `host` would listen on every interface."""
        if not isinstance(section, dict):
            return
        absent = [key for key in schema.model_fields if key not in section]
        for key in section:
            if key in schema.model_fields:
                continue
            if difflib.get_close_matches(str(key).lower(), absent, cutoff=0.75):
                raise SetupError(f"{self.origin}: {unknown_key(key, absent)}")


class _Dumper(yaml.SafeDumper):
    """A YAML writer that repeats a shared value, where PyYAML's would name it `id001`."""

    def ignore_aliases(self, data: Any) -> bool:
        return True


def _is_config(target: str) -> bool:
    try:
        path = Path(target).expanduser()
        if path.is_dir() or path.suffix in _WEIGHTS_SUFFIXES:
            return False
        return path.exists() or path.suffix.lower() in (".yaml", ".yml")
    except (OSError, RuntimeError) as error:  # the second is for `~nobody`
        raise SetupError(f"cannot read {target}: {error}") from None


def _read(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:  # so that YAML finds the encoding, from a BOM
            content = yaml.safe_load(file)
    except (OSError, yaml.YAMLError) as error:
        raise SetupError(f"cannot read {path}: {' '.join(str(error).split())}") from None
    if not isinstance(content, dict):
        raise SetupError(f"{path} is not a Serve config: it has no 'applications'")
    return content


def _set(content: dict[str, Any], section: str, flags: Mapping[str, Any]) -> None:
    present = content.get(section) or {}
    if _given(flags) and isinstance(present, dict):
        content[section] = present | _given(flags)


def _given(flags: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in flags.items() if value is not None}


def _mappings(items: Any) -> list[dict[str, Any]]:
    """What has another shape is left for validation to name."""
    if not isinstance(items, list):
        return []
    return [item for item in items if isinstance(item, dict)]
