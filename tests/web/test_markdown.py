"""The page's Markdown, against markdown-it-py, which follows the CommonMark specification."""

import random
import re
from html.parser import HTMLParser
from importlib.resources import files

import pytest
from markdown_it import MarkdownIt

from tests.support.browser import strict_page

STANDARD = [
    "Run:\n\n    if a < b:\n\n        print('**')\n\nafter\n    no code, after a paragraph",
    "\tindented by a tab\n\n```make\nall:\n\tcc a.c\n```",
    "````\n```\ninner\n```\n````\n~~~\nunclosed, while it streams",
    "__bold__, **bold**, _slanted_, ***both***, **a *b* c**, *a **b** c*, ~~gone~~",
    "snake_case_names, a__b__c, 2 * 3 * 4, un*believ*able, **Note:** x, \\*escaped\\*, C:\\dir",
    "**over\ntwo lines**, and **unclosed",
    "`a*b*c`, `` a`b ``, ``` `` ```, `unclosed",
    "[Mercury](https://example.com/Mercury_(planet)) ([b](https://example.com/b))",
    '[a](https://example.com/a "title"), [b [c]](<https://example.com/b>), <https://example.com>',
    "[**a** `]`](https://example.com/a\\_b?x=1&amp;y=2), *[a*](https://example.com)",
    "[a][One], [two][], [two], [three]\n\n[one]: https://example.com/1\n[two]: https://a.b/2 'c'",
    "&lt;b&gt; &amp; &#35; &#x41; & &nothing; <b>HTML</b>",
    "Title\n=====\n\nSection\n---\n\n## Closed ##\n#hashtag\n\n* * *",
    "3. one\n   - inner\n     - innermost\n4. two\n\n   more of two\n\n- a\n+ b",
    "1. Run\n\n   ```sh\n   ls\n   ```\n2. Then\n\n       indented\n-\n- b",
    "- a line\nthat goes on\n- b\n\n> quoted\ngoes on\n> > deeper\n\n> ```\n> code\nno longer",
    "| a | b |\n|:--|--:|\n| `x \\| y` | **2** |\n| | 3 |\n\nc | d\n--|--\n1 | 2",
    "a\r\n\r\n- b\r\n",
]
# What models mean, where the specification reads it otherwise; and the same in its own terms.
LENIENT = {
    "| a | b |\n|-|-|\n| `x | y` | `||` |": "| a | b |\n|-|-|\n| `x \\| y` | `\\|\\|` |",
    "1. a\n  - b\n2. c": "1. a\n   - b\n2. c",
    "See https://example.com/a_(b)_c.": "See <https://example.com/a_(b)_c>.",
    "(**https://example.com/a**)": "(**<https://example.com/a>**)",
    "![picture](https://example.com/p.png)": "[picture](https://example.com/p.png)",
    "[a](javascript:alert(1)) [b](/status)": "\\[a](javascript:alert(1)) \\[b](/status)",
}
RENDER = """async (texts) => {
    const { markdown } = await import("/markdown.js");
    return texts.map((text) => {
        const root = document.createElement("div");
        root.append(...markdown(text));
        for (const caption of root.querySelectorAll("figcaption")) caption.remove();
        return root.innerHTML;
    });
}"""


class Outline(HTMLParser):
    """The tags, addresses and text of some HTML, without what is a matter of style."""

    def __init__(self, html, heading_offset=0):
        super().__init__()
        self.text, self._heading_offset = "", heading_offset
        self.feed(html)
        self.close()
        blocks = "p|li|[ou]l|h.|hr|blockquote|table|t[rhd]|pre"
        self.text = re.sub(f"\n*(⟨/?(?:{blocks})\\b[^⟩]*⟩)\n*", r"\1", self.text)
        self.text = re.sub("\n(?=⟨/code⟩⟨/pre⟩)", "", self.text)

    def handle_starttag(self, tag, attrs):
        kept = [value for name, value in attrs if name in ("href", "start") and value != "1"]
        self._add("", tag, kept)

    def handle_endtag(self, tag):
        self._add("/", tag, [])

    def handle_startendtag(self, tag, attrs):
        self.handle_starttag(tag, attrs)

    def handle_data(self, data):
        self.text += data

    def _add(self, slash, tag, values):
        if re.fullmatch(r"h\d", tag):
            tag = f"h{min(6, int(tag[1]) + self._heading_offset)}"
        if tag not in ("figure", "thead", "tbody", "br"):
            self.text += f"⟨{slash}{' '.join(['del' if tag == 's' else tag, *values])}⟩"


def reference(text):
    parser = MarkdownIt("js-default")
    tokens = parser.parse(text + "\n")
    for token in tokens:
        token.hidden = False  # the page gives a list's items paragraphs, also in a tight list
    return Outline(parser.renderer.render(tokens, parser.options, {}), heading_offset=2).text


@pytest.fixture(scope="module")
def render(browser):
    def serve(route):
        name = route.request.url.rpartition("/")[2]
        if name:
            route.fulfill(path=files("serve_app.web") / "static" / name)
        else:
            route.fulfill(body="", content_type="text/html")

    with strict_page(browser) as page:
        page.route("**/*", serve)
        page.goto("http://localhost/")  # the route answers, so no connection is made
        yield lambda *texts: [Outline(html).text for html in page.evaluate(RENDER, list(texts))]


@pytest.mark.parametrize("text", STANDARD)
def test_standard_markdown(render, text):
    assert render(text) == [reference(text)]


@pytest.mark.parametrize(("text", "standard"), LENIENT.items())
def test_markdown_as_models_write_it(render, text, standard):
    assert render(text) == [reference(standard)]


def test_any_mix_of_inline_marks(render):
    # A link's text ends in a letter, since markdown-it takes its "]" for a space.
    pieces = ["*", "**", "_", "__", "`", "a", "b", " ", ".", "\\", "[", "b](http://a.b/(c))"]
    draw = random.Random(0)
    texts = [f"a {''.join(draw.choices(pieces, k=10))} a" for _ in range(500)]
    texts = [text for text in texts if text.count("http") < 2 and not re.search(r"[*_]{9}", text)]
    for text, got in zip(texts, render(*texts), strict=True):
        if "http" not in re.sub("⟨[^⟩]*⟩", "", got):  # only the page links a bare address
            assert got == reference(text), text


def test_a_model_that_loops_makes_no_deep_tree(render):
    loops = ["> " * 2000, "- " * 2000, "*a " * 2000 + "a* " * 2000, "[" * 2000, "`a``" * 2000]
    for got in render(*(f"{loop}end" for loop in loops)):
        depth = deepest = 0
        for slash in re.findall("⟨(/?)", got):
            depth += -1 if slash else 1
            deepest = max(deepest, depth)
        assert "end" in got and deepest < 50
