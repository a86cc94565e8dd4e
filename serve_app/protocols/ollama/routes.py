"""Ollama's routes: the method, the path, the handler and the body's schema of each."""

from typing import Any

from serve_app.protocols.ollama import chat, embed, generate, manage, models
from serve_app.protocols.ollama.schema import ModelBody

ROUTES: list[tuple[str, str, Any, Any]] = [
    ("GET", "/api/version", models.version, None),
    ("GET", "/api/tags", models.list_models, None),
    ("GET", "/api/ps", models.list_loaded, None),
    ("POST", "/api/show", models.show, ModelBody),
    ("POST", "/api/chat", chat.chat, chat.OllamaChatBody),
    ("POST", "/api/generate", generate.generate, generate.GenerateBody),
    ("POST", "/api/embed", embed.embed, embed.EmbedBody),
    ("POST", "/api/embeddings", embed.embed_one, embed.EmbedOneBody),
    ("POST", "/api/pull", manage.pull, manage.PullBody),
    ("DELETE", "/api/delete", manage.delete, ModelBody),
]
