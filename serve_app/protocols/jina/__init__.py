"""Jina's gRPC protocol. A Serve config names `add_to_server` among its servicer functions."""

from serve_app.protocols.jina.wire import add_to_server

__all__ = ["add_to_server"]
