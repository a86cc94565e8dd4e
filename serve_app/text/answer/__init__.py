"""From a replica's token ids to text, reasoning and tool calls. This runs in the ingress."""

from serve_app.text.answer.answer import Answer

__all__ = ["Answer"]
