import re

import pytest

from serve_app.protocols.anthropic.request import MessagesBody
from serve_app.protocols.openai.chat import ChatBody
from serve_app.protocols.openai.completions import CompletionBody
from serve_app.protocols.openai.responses_request import ResponsesBody
from tests.support.server import ROOT


@pytest.mark.parametrize(
    ("body", "rows"),
    [
        (ChatBody, "Chat and completions|Chat only"),
        (CompletionBody, "Chat and completions|Completions only"),
        (ResponsesBody, "Responses"),
        (MessagesBody, "Anthropic"),
    ],
)
def test_the_table_has_every_parameter(body, rows):
    cells = re.findall(
        rf"^\| (?:{rows}) \|(.*)\|(.*)\|$", (ROOT / "docs/apis.md").read_text(), re.M
    )
    supported, refused = (
        set(re.findall(r"`(\w+)`", "".join(column))) for column in zip(*cells, strict=True)
    )
    assert supported >= body.model_fields.keys() - {"best_of"}
    assert refused >= body.unsupported.keys()
