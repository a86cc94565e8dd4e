"""The ways in which models think aloud. The first whose signs a template has is its format."""

from serve_app.markup.syntax import ReasoningFormat

REASONING_FORMATS = (
    ReasoningFormat(  # gpt-oss
        signs=(("<|channel|>analysis",),),
        opening="<|channel|>analysis<|message|>",
        closing="<|end|>",
        resume="<|start|>assistant",
        text_opening="<|channel|>final<|message|>",
        labels=(
            "<|channel|>commentary<|message|>",
            "<|channel|>final <|constrain|>json<|message|>",
            "<|end|>",
            "<|return|>",
        ),
    ),
    ReasoningFormat(  # Gemma 4
        signs=(("<|channel>thought",),),
        opening="<|channel>thought\n",
        closing="<channel|>",
    ),
    ReasoningFormat(  # Magistral and Ministral
        signs=(("[THINK]",),),
        opening="[THINK]",
        closing="[/THINK]",
    ),
    ReasoningFormat(  # Granite 3
        signs=(("</think>", "<response>"),),
        opening="<think>",
        closing="</think>",
        labels=("<response>", "</response>"),
        switch="thinking",
    ),
    ReasoningFormat(
        signs=(("</think>",),),
        opening="<think>",
        closing="</think>",
    ),
)
