"""The page's Markdown renderer, in headless Chromium, against markdown-it."""

import json
from html.parser import HTMLParser

import pytest
import scripted_model
from browser import PROGRAM, Browser
from server_support import Server

pytestmark = [
    pytest.mark.reference,
    pytest.mark.slow,
    pytest.mark.skipif(not PROGRAM, reason="Chromium is not installed"),
]

DOCUMENTS = [
    "# One\n## Two ##\ntext\nnext line\n\n####### seven\n\n#hashtag\n\nTitle\n===\nSub\n---\n\n***\n- - -",
    "*a* **b** ***c*** _d_ __e__ ~~f~~ *a **b** c* **a *b* c** *a**b**c* **open *x* 2 * 3 * 4 snake_case_name ~5",
    '**Note:** this, **"quoted"**, a*b*c, __init__.py, **`code`**, *(x)*, **a**b, * not*, **中文**文本',
    "`a` `` a`b `` `*x*` `<b>` `open \\* \\_ \\\\ \\a &amp; &lt;b&gt; AT&T a\\\nb  \nc",
    "```python\ndef f():\n\treturn '<b>'\n\n# *x*\n```\nafter\n~~~\n```\n~~~\n````md\n```\nx\n```\n````",
    "```c\nint unfinished(",
    "text\n\n    indented\n\n      code\n\nend",
    "- a\n- b\n  - c\n    - d\n  - e\n- f\nlazy\n\nafter\n\n+ x\n* y\n-\n",
    "Steps:\n1. **One**\n\n   More.\n2. Two\n   ```sh\n   make\n\n   make test\n   ```\n3. Three\n\n7) seven\n8) eight",
    "1. a\n    - b\n    - c\n2. d\n\t- e\n10. f\n\n- a\n\n- b\n\n1.5 is no list\n-1 nor this",
    "> quote\nlazy\n> > deeper\n>\n> - item\n\n> other\n# heading",
    "Data:\n| a | b | c |\n|:--|:-:|--:|\n| `x\\|y` | **2** | 3 |\n| 4 | | 6 |\n\na | b\n--- | ---\n1 | 2",
    "not | a table\n| nor | this |",
    '[a *b*](https://example.org/x_(y)?q=1 "title") <https://example.org/z> [m](mailto:a@example.org) [x] a[0][1] [y](',
    "<script>alert(1)</script>\n\n<img src=x onerror=alert(1)> <a href='https:x'>y</a> <!-- c -->",
]


class Outline(HTMLParser):
    """A document's tags and words, without the page's wrappers or differences of white space outside code."""

    def __init__(self, html):
        super().__init__()
        self.parts = []
        self.in_code = False
        self.feed(html)
        self.close()

    def handle_starttag(self, tag, attributes):
        self.in_code = tag == "code"
        if tag != "div":
            self.parts.append((tag, {name: value for name, value in attributes if name in ("href", "start")}))

    def handle_startendtag(self, tag, attributes):
        self.handle_starttag(tag, attributes)

    def handle_endtag(self, tag):
        self.in_code = False
        if tag != "div":
            self.parts.append(("/" + tag,))

    def handle_data(self, data):
        self.parts += [data.removesuffix("\n")] if self.in_code else data.split()


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    folder = tmp_path_factory.mktemp("markdown")
    with Server(folder, scripted_model.write(folder / "m.gguf"), "-c", 256) as server, Browser(folder / "p") as browser:
        browser.load(server.url)
        yield browser


def render(browser, text, result="root.innerHTML"):
    return browser.evaluate(f"""import("./page/markdown.js").then(({{renderMarkdown}}) => {{
      const root = document.createElement("div");
      for (const node of renderMarkdown({json.dumps(text)})) root.append(node);
      for (const bar of root.querySelectorAll(".code-bar")) bar.remove();
      return {result};
    }})""")


@pytest.mark.parametrize("text", DOCUMENTS, ids=range(len(DOCUMENTS)))
def test_agrees_with_markdown_it(browser, text):
    from markdown_it import MarkdownIt

    reference = MarkdownIt("commonmark", {"html": False, "breaks": True}).enable(["table", "strikethrough"])
    assert Outline(render(browser, text)).parts == Outline(reference.render(text)).parts


@pytest.mark.parametrize(
    "address",
    [
        "javascript:alert(1)",
        "JaVaScRiPt:x",
        "\x01javascript:x",
        "data:text/html,x",
        "file:///x",
        "/status",
        "//a.example",
    ],
)
def test_other_links_stay_text(browser, address):
    text = f"[a]({address}) ![b]({address}) <{address}>"
    assert render(browser, text, "[root.textContent, root.querySelectorAll('p *').length]") == [text, 0]


def test_images_and_bare_addresses_become_links(browser):
    text = '![cat](https://a.example/c.png) (see http://b.example/x_y_z). [q](https://c.example/"onclick="x)'
    found = render(browser, text, "[...root.querySelectorAll('p *')].map(a => [a.tagName, a.textContent, a.href])")
    assert found == [
        ["A", "cat", "https://a.example/c.png"],
        ["A", "http://b.example/x_y_z", "http://b.example/x_y_z"],
        ["A", "q", "https://c.example/%22onclick=%22x"],
    ]


@pytest.mark.parametrize("piece", ["> ", "- ", "*a ", "*", "[", "[a](", "`a`` ", "- a\n", "|", "<https:", " "])
def test_a_model_that_repeats_itself_does_not_break_the_page(browser, piece):
    assert render(browser, piece * 20000 + "end", "root.textContent").endswith("end")


def test_the_browser_refuses_to_parse_html(browser):
    assert browser.evaluate("try { document.body.innerHTML = '<b>'; } catch (error) { error.name; }") == "TypeError"
