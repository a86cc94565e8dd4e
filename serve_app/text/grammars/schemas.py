"""JSON schemas: dropping what forbids nothing, relaxing what cannot be enforced, finding types."""

import json
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any
from urllib.parse import unquote

from serve_app.text.grammars.lark import GrammarError, compiled, json_of

Schema = dict[str, Any]

JSON_TYPES = {
    str: "string",
    int: "integer",
    float: "number",
    bool: "boolean",
    type(None): "null",
    list: "array",
    dict: "object",
}
_DEFINITIONS = ("$defs", "definitions")
_MAX_REFERENCES = 64  # that are followed to find a type
_NAMED_SCHEMAS = ("properties", "patternProperties", *_DEFINITIONS)
_SCHEMAS = ("items", "prefixItems", "additionalProperties", "propertyNames")
_CHOICES = ("anyOf", "oneOf", "allOf")
_ANNOTATIONS = ("title", "description", "default", "examples", "$comment", "$schema")
_FORBIDS_NOTHING = {
    "propertyNames": (True, {}, {"type": "string"}),
    "uniqueItems": (False,),
    "unevaluatedProperties": (True, {}),
    "unevaluatedItems": (True, {}),
    "dependencies": ({},),
    "dependentRequired": ({},),
    "dependentSchemas": ({},),
}


def simplified(schema: Any) -> Any:
    """A schema that allows the same values, and has fewer keywords to be refused for."""
    if not isinstance(schema, dict):
        return schema
    kept = {
        keyword: value
        for keyword, value in _with_subschemas(schema, simplified).items()
        if keyword not in _ANNOTATIONS and value not in _FORBIDS_NOTHING.get(keyword, ())
    }
    match kept.get("allOf"):
        case [dict(only)] if not only.keys() & kept.keys():
            del kept["allOf"]
            kept |= only
    return kept


def relaxed(schema: Any, root: Schema) -> Any:
    """Without the keywords that cannot be enforced. It allows all that `schema` does."""
    if not isinstance(schema, dict):
        return schema if isinstance(schema, bool) else {}
    kept = {}
    for keyword, value in _with_subschemas(schema, lambda part: relaxed(part, root)).items():
        if keyword == "oneOf":  # a grammar cannot tell that only one fits
            keyword = "anyOf"
        if _can_enforce(keyword, value, root):
            kept[keyword] = value
    return kept


def with_all_targets_in_defs(root: Schema) -> Schema:
    """Then any part of it can be compiled alone, given those definitions."""
    names: dict[str, str] = {}
    targets: list[Any] = []

    def repointed(schema: Any) -> Any:
        if not isinstance(schema, dict):
            return schema
        own = {keyword: value for keyword, value in schema.items() if keyword not in _DEFINITIONS}
        changed = _with_subschemas(own, repointed)
        reference = schema.get("$ref")
        if (target := resolve(reference, root)) is not None:
            if reference not in names:
                names[schema["$ref"]] = f"#/$defs/{len(targets)}"
                targets.append(target)
            changed["$ref"] = names[schema["$ref"]]
        return changed

    schema: Schema = repointed(root)
    definitions: Schema = {}
    while len(definitions) < len(targets):  # a target may refer to more
        definitions[str(len(definitions))] = repointed(targets[len(definitions)])
    return schema | {"$defs": definitions} if definitions else schema


def check(schema: Schema) -> None:
    if problem := _problem(json.dumps(schema)):
        raise GrammarError(problem)


def resolve(reference: Any, root: Schema) -> Any:
    """What a `$ref` points at, or None. Nothing outside the schema is looked up."""
    if not isinstance(reference, str) or reference.split("/")[0] != "#":
        return None
    target: Any = root
    for step in unquote(reference).split("/")[1:]:
        if isinstance(target, list):
            target = {str(index): item for index, item in enumerate(target)}
        if not isinstance(target, dict):
            return None
        target = target.get(step.replace("~1", "/").replace("~0", "~"))
    return target


def dereferenced(root: Schema) -> Schema:
    target = resolve(root.get("$ref"), root)
    return target if isinstance(target, dict) else root


def parameter_types(schema: Schema) -> dict[str, frozenset[str]]:
    """The JSON types that each parameter may have. An empty set stands for any."""
    properties = dereferenced(schema).get("properties", {})
    return {name: _types(part, schema, set()) for name, part in properties.items()}


def listed_values(schema: Mapping[str, Any]) -> list[Any]:
    return [schema["const"]] if "const" in schema else list(schema.get("enum", []))


def stated_types(schema: Mapping[str, Any]) -> list[str]:
    stated = schema.get("type", [])
    return [stated] if isinstance(stated, str) else list(stated)


def _types(schema: Any, root: Schema, followed: set[str]) -> frozenset[str]:
    if not isinstance(schema, dict):
        return frozenset()
    if values := listed_values(schema):
        return frozenset(JSON_TYPES[type(value)] for value in values)
    if stated := stated_types(schema):
        return frozenset(stated)
    if (
        (reference := schema.get("$ref"))
        and reference not in followed
        and len(followed) < _MAX_REFERENCES
    ):
        followed.add(reference)
        return _types(resolve(reference, root), root, followed)
    choices = schema.get("anyOf") or schema.get("oneOf") or []
    options = [_types(choice, root, followed) for choice in choices]
    return frozenset().union(*options) if all(options) else frozenset()


def _with_subschemas(schema: Schema, change: Callable[[Any], Any]) -> Schema:
    changed = dict(schema)
    for keyword, value in schema.items():
        if keyword in _NAMED_SCHEMAS and isinstance(value, dict):
            changed[keyword] = {name: change(part) for name, part in value.items()}
        elif keyword in (*_SCHEMAS, *_CHOICES):
            changed[keyword] = [*map(change, value)] if isinstance(value, list) else change(value)
    return changed


def _can_enforce(keyword: str, value: Any, root: Schema) -> bool:
    """llguidance is asked about the keyword alone, with its subschemas left blank."""
    if keyword == "$ref":
        return isinstance(resolve(value, root), dict)
    return not _problem(json.dumps(_with_subschemas({keyword: value}, lambda _: {})))


def _problem(schema_text: str) -> str | None:
    is_short = len(schema_text) < 4096  # the cache's size counts entries, and not bytes
    return (_remembered_problem if is_short else _find_problem)(schema_text)


def _find_problem(schema_text: str) -> str | None:
    try:
        compiled(f"start: {json_of(json.loads(schema_text))}")
    except GrammarError as error:
        return str(error)
    return None


_remembered_problem = lru_cache(maxsize=4096)(_find_problem)
