"""The few of Jina's protobuf messages that its client sends and reads."""

import uuid
from dataclasses import dataclass
from typing import Any

import grpc
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

from serve_app.config import Limits
from serve_app.errors import RequestError, TooLargeError

# Fields by name: (number, type). A type in a list repeats.
_SCHEMA: dict[str, dict[str, tuple[int, Any]]] = {
    "Request": {"header": (1, "Header"), "document": (4, "Dict")},
    "Header": {"request_id": (1, "string"), "status": (2, "Status"), "endpoint": (3, "string")},
    "Status": {"code": (1, "int32"), "description": (2, "string")},
    "Dict": {"entries": (1, ["Entry"])},
    "Entry": {"key": (1, "string"), "value": (2, "Node")},
    "List": {"items": (1, ["Node"])},
    "Node": {
        "text": (1, "string"),
        "integer": (2, "int32"),
        "number": (3, "double"),
        "boolean": (4, "bool"),
        "list": (9, "List"),
        "tuple": (11, "List"),
        "dict": (12, "Dict"),
    },
}


def _request_class() -> Any:
    kinds = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="jina")
    for name, fields in _SCHEMA.items():
        message = file.message_type.add(name=name)
        for field, (number, kind) in fields.items():
            label = kinds.LABEL_REPEATED if isinstance(kind, list) else kinds.LABEL_OPTIONAL
            added = message.field.add(name=field, number=number, label=label)
            kind = kind[0] if isinstance(kind, list) else kind
            if kind in _SCHEMA:
                added.type, added.type_name = kinds.TYPE_MESSAGE, kind
            else:
                added.type = getattr(kinds, f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Request"))


_Request = _request_class()


@dataclass(frozen=True)
class Frame:
    """A message's bytes, with the one method that Ray's proxy calls."""

    data: bytes = b""

    def SerializeToString(self) -> bytes:
        return self.data


def add_to_server(servicer: Any, server: Any) -> None:
    calls = {
        "jina.JinaSingleDocumentRequestRPC": ("stream_doc", grpc.unary_stream_rpc_method_handler),
        "jina.JinaGatewayDryRunRPC": ("dry_run", grpc.unary_unary_rpc_method_handler),
    }
    for service, (method, make_handler) in calls.items():
        handler = make_handler(getattr(servicer, method), Frame, Frame.SerializeToString)
        server.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler(service, {method: handler})]
        )


def read(frame: Frame, limits: Limits | None = None) -> tuple[str, str, dict[str, Any]]:
    """A request's id, endpoint and document."""
    # gRPC has only Ray's limit, unless the config states one.
    if limits and "body_bytes" in limits.model_fields_set and len(frame.data) > limits.body_bytes:
        raise TooLargeError(f"The message is larger than {limits.body_bytes} bytes.")
    try:
        request = _Request.FromString(frame.data)
    except DecodeError:
        raise RequestError("The message is not a Jina request.") from None
    for entry in request.document.entries:  # counted first, since reading them is slow
        if limits and entry.key == "message" and len(entry.value.list.items) > limits.messages:
            raise RequestError(f"Invalid 'message': it may have {limits.messages} items at most.")
    return request.header.request_id, request.header.endpoint, _value(request.document)


def write(header: dict[str, Any], document: dict[str, Any] | None = None) -> Frame:
    return Frame(
        _Request(header=header, document=document and _node(document)["dict"]).SerializeToString()
    )


def text_reply(request_id: str, text: str) -> Frame:
    return write({"request_id": request_id}, {"id": uuid.uuid4().hex, "text": text})


def error_reply(request_id: str, error: RequestError) -> Frame:
    return write({"request_id": request_id, "status": {"code": 1, "description": error.message}})


def _node(value: Any) -> dict[str, Any]:
    if isinstance(value, dict):
        return {"dict": {"entries": [{"key": key, "value": _node(v)} for key, v in value.items()]}}
    if isinstance(value, list):
        return {"list": {"items": [_node(item) for item in value]}}
    return {{str: "text", int: "integer", float: "number", bool: "boolean"}[type(value)]: value}


def _value(message: Any) -> Any:
    kind = message.DESCRIPTOR.name
    if kind == "Dict":
        return {entry.key: _value(entry.value) for entry in message.entries}
    if kind == "List":
        return [_value(item) for item in message.items]
    for field, value in message.ListFields():
        return _value(value) if field.message_type else value
    return None
