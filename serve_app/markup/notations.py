"""The ways in which a call's arguments are written."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Notation:
    """How a mapping is written. The defaults are JSON's.

    A mapping is `opening member (separator member)* closing`, and a member is
    `before_key KEY before_value VALUE after_value`.
    """

    opening: str = "{"
    closing: str = "}"
    separator: str = ", "
    before_key: str = ""
    before_value: str = ": "
    after_value: str = ""
    quoted_keys: bool = True
    quotes: tuple[str, ...] = ('"',)  # with none, only the schema tells "3" from 3
    escapes: bool = True  # whether a backslash in a string is special
    true: str = "true"
    false: str = "false"
    null: str = "null"
    nested: "Notation | None" = None  # for lists and mappings inside, if not this one

    @property
    def inner(self) -> "Notation":
        return self.nested or self


def tags(before_key: str, before_value: str, after_value: str, closing: str) -> Notation:
    """Each argument in tags of its own: a string as it is, and anything else as JSON."""
    return Notation(
        opening="",
        closing=closing,
        separator="",
        before_key=before_key,
        before_value=before_value,
        after_value=after_value,
        quoted_keys=False,
        quotes=(),
        escapes=False,
        nested=JSON,
    )


JSON = Notation()
PYTHON = Notation(quotes=('"', "'"), true="True", false="False", null="None")
KEYWORDS = Notation(
    opening="",
    closing=")",
    before_value="=",
    quoted_keys=False,
    quotes=PYTHON.quotes,
    true="True",
    false="False",
    null="None",
    nested=PYTHON,
)
GEMMA = Notation(
    separator=",", before_value=":", quoted_keys=False, quotes=('<|"|>',), escapes=False
)

# Templates mix the two spellings, and so do the models that were trained on them.
CONSTANTS = {"true": True, "True": True, "false": False, "False": False, "null": None, "None": None}
