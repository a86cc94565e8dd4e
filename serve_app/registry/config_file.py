"""Reading a running server's config again."""

from pathlib import Path

import yaml

from serve_app.config import Config, parse_config
from serve_app.errors import SetupError

_SET_BY_THE_LAUNCHER = ("config_file", "model_flags")
_SET_BY_FLAGS = ("api_keys_file", "model_folders")  # so the file may be silent on them


def reread(running: Config, application: str) -> Config:
    if not running.config_file:
        raise SetupError("this server was not started from a config file, and has no 'config_file'")
    path = Path(running.config_file).expanduser()
    try:
        with path.open("rb") as file:  # so that YAML finds the encoding, from a BOM
            applications = yaml.safe_load(file)["applications"]
        [args] = [app["args"] for app in applications if app.get("name", "default") == application]
        models = [model | running.model_flags for model in args["models"]]
    except (OSError, yaml.YAMLError) as error:
        raise SetupError(f"cannot read {path}: {' '.join(str(error).split())}") from None
    except (LookupError, TypeError, ValueError, AttributeError):
        raise SetupError(f"{path} has no list of models for {application!r}") from None
    return parse_config(args | {"models": models})


def needing_a_restart(running: Config, new: Config) -> list[str]:
    """The keys that differ, and that a reload leaves as they are."""
    return [
        key
        for key in Config.model_fields
        if key not in ("models", *_SET_BY_THE_LAUNCHER)
        and (key not in _SET_BY_FLAGS or key in new.model_fields_set)
        and getattr(running, key) != getattr(new, key)
    ]
