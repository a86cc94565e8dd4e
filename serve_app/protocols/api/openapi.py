"""The document at /openapi.json. Routes parse their own bodies, so FastAPI cannot see those."""

from collections.abc import Mapping
from typing import Any

from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi
from pydantic import BaseModel, TypeAdapter
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import core_schema

from serve_app.config import Config, Limits
from serve_app.protocols.error_shapes import is_ollamas
from serve_app.protocols.limits import AtMost
from serve_app.protocols.ollama.replies import NDJSON
from serve_app.protocols.wire import Json, OrText

_TEXT = {"type": "string"}
_NULL = {"type": "null"}
_MAXIMA = {"array": "maxItems", "object": "maxProperties", "integer": "maximum"}
_KEYS = {
    "bearer": {"type": "http", "scheme": "bearer"},
    "header": {"type": "apiKey", "in": "header", "name": "x-api-key"},
}


class _AsValidated(GenerateJsonSchema):
    """A schema generator that adds what the validators of wire.py allow and forbid."""

    def __init__(self, limits: Limits) -> None:
        super().__init__(ref_template="#/components/schemas/{model}")
        self._limits = limits

    def function_before_schema(self, schema: core_schema.BeforeValidatorFunctionSchema) -> Json:
        described = super().function_before_schema(schema)
        validator = schema["function"]["function"]
        if isinstance(validator, OrText):
            return {"anyOf": [_TEXT, described]}
        if isinstance(validator, AtMost):
            return described | {_MAXIMA[described["type"]]: validator.under(self._limits)}
        return described

    def default_schema(self, schema: core_schema.WithDefaultSchema) -> Json:
        described = self.generate_inner(schema["schema"])
        default = schema.get("default")
        options = [option for option in described.get("anyOf", [described]) if option != _NULL]
        is_plain = default is not None and not isinstance(default, BaseModel)
        return {"anyOf": [*options, _NULL], **({"default": default} if is_plain else {})}


def describe_api(api: FastAPI, bodies: Mapping[str, Any], config: Config) -> Json:
    """`bodies` has the model of each route that takes one."""
    adapters = {path: TypeAdapter(body) for path, body in bodies.items()}
    schemas, definitions = _AsValidated(config.limits).generate_definitions(
        [(path, "validation", adapter.core_schema) for path, adapter in adapters.items()]
    )
    document = get_openapi(title=api.title, version=api.version, routes=api.routes)
    document["components"] = {"schemas": definitions, "securitySchemes": _KEYS}
    for path, operations in document["paths"].items():
        for operation in operations.values():
            streams = "stream" in getattr(bodies.get(path), "model_fields", ())
            operation["responses"] = _responses(path, streams)
            if path in bodies:
                body = _json(schemas[path, "validation"])
                operation["requestBody"] = {"required": True, "content": body}
            if config.needs_keys and path != "/health":
                operation["security"] = [{scheme: []} for scheme in _KEYS]
    return document


def _responses(path: str, streams: bool) -> Json:
    stream: Json = {NDJSON if is_ollamas(path) else "text/event-stream": {}} if streams else {}
    kinds = ["object", "array"] if path.endswith("/rerank") else "object"  # TEI's is an array
    answer = _json({"type": kinds}) | stream
    detail = {"anyOf": [_TEXT, _NULL]}
    error = _object(error=_object(type=_TEXT, message=_TEXT, param=detail, code=detail))
    if path.startswith("/v1/messages"):
        error = _object(type={"const": "error"}, error=_object(type=_TEXT, message=_TEXT))
    if is_ollamas(path):
        error = _object(error=_TEXT)
    return {
        "200": {"description": "The answer", "content": answer},
        "4XX": {"description": "The request is refused", "content": _json(error)},
        "5XX": {"description": "The server cannot answer", "content": _json(error)},
    }


def _json(schema: Json) -> Json:
    return {"application/json": {"schema": schema}}


def _object(**properties: Json) -> Json:
    return {"type": "object", "properties": properties, "required": list(properties)}
