"""Schemas, patterns and tool calls as grammars for llguidance."""

STACK_BYTES = 256 << 20  # for threads that compile: llguidance recurses along references
