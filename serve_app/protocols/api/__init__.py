"""The ASGI application, which puts the HTTP and WebSocket protocols together."""

from serve_app.protocols.api.routes import create_api

__all__ = ["create_api"]
