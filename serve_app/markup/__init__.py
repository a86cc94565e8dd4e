"""How each family of models marks reasoning and tool calls in its text.

This is data. Prompts, grammars and the reader of answers are all made from the same entries.
"""
