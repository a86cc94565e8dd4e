"""Jina's /chat with nothing but grpcio: python examples/grpc_client.py [PORT]"""

import sys

import grpc


def field(number: int, data: bytes) -> bytes:
    """A protobuf field of under 16 KiB."""
    return bytes([number << 3 | 2, len(data) & 127 | 128, len(data) >> 7]) + data


def entry(key: bytes, node: bytes) -> bytes:
    return field(1, field(1, key) + field(2, node))


role = entry(b"role", field(1, b"user"))
content = entry(b"content", field(1, b"What is the capital of France?"))
document = entry(b"message", field(9, field(1, field(12, role + content))))
with grpc.insecure_channel(f"127.0.0.1:{sys.argv[1] if sys.argv[1:] else 12345}") as channel:
    call = channel.unary_stream("/jina.JinaSingleDocumentRequestRPC/stream_doc")
    print(*call(field(1, field(3, b"/chat")) + field(4, document)))
