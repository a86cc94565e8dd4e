import re

import pytest

from serve_app.protocols.anthropic.request import MessagesBody
from serve_app.protocols.ollama.chat import OllamaChatBody
from serve_app.protocols.ollama.generate import GenerateBody
from serve_app.protocols.ollama.schema import Options
from serve_app.protocols.openai.chat import ChatBody
from serve_app.protocols.openai.completions import CompletionBody
from serve_app.protocols.openai.responses_request import ResponsesBody
from tests.support.server import ROOT


@pytest.mark.parametrize(
    ("page", "body", "rows"),
    [
        ("apis", ChatBody, "Chat and completions|Chat only"),
        ("apis", CompletionBody, "Chat and completions|Completions only"),
        ("apis", ResponsesBody, "Responses"),
        ("apis", MessagesBody, "Anthropic"),
        ("ollama", OllamaChatBody, "Chat and generate|Chat only"),
        ("ollama", GenerateBody, "Chat and generate|Generate only"),
        ("ollama", Options, "Options"),
    ],
)
def test_the_table_has_every_parameter(page, body, rows):
    cells = re.findall(
        rf"^\| (?:{rows}) \|(.*)\|(.*)\|$", (ROOT / f"docs/{page}.md").read_text(), re.M
    )
    supported, refused = (
        set(re.findall(r"`(\w+)`", "".join(column))) for column in zip(*cells, strict=True)
    )
    assert supported >= body.model_fields.keys() - {"best_of"}
    assert refused >= body.unsupported.keys()
