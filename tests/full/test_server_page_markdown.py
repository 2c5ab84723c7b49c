"""How the page shows a reply, and copies from it."""

import random

from playwright.sync_api import expect

import browsing
from browsing import allow_tokens, button, clipboard

MARKUP = "<img src=x onerror=alert(1)><script>alert(2)</script>"
DOCSTRING = 'def f():\n    """Use:\n    ```\n    f()\n    ```\n    """\n\treturn 1'
README = "# Tool\nRun:\n```sh\ntool\n```\nand\nwait."
WIKI = "https://example.com/Pulsar_(star)"

# Each text, and its elements in a short form: tag[attribute](children).
CASES = {
    f"```python\n{DOCSTRING}\n```\nafter": f"code[python]({DOCSTRING})p(after)",
    f"```markdown\n{README}\n```\nafter": f"code[markdown]({README})p(after)",
    f"````\n{README}\n````": f"code[]({README})",
    "```\n```a\n```\nb\n```\nc\n```": "code[](```a)p(b)code[](c)",
    "text\n\n    a\n\n\tb\n": "p(text)code[](a\n\nb)",
    "1. Run:\n   ```sh\n   a\n\n    b\n   ```\n2. End": "ol[1](li(Run:code[sh](a\n\n b))li(End))",
    "- a\n\t- b\n\t\t- c\n- d": "ul(li(aul(li(bul(li(c)))))li(d))",
    "3) a\n\n4) b\nlazy": "ol[3](li(p(a))li(p(b\nlazy)))",
    "> a\n> - b\n\n***\nTitle\n---\n# C# #": "blockquote(p(a)ul(li(b)))hr()h3(Title)h2(C#)",
    "Sizes:\na | b | c\n:-|:-:|-:\n`x\\|y` | \\| |": "p(Sizes:)table("
    "tr(th[left](a)th[center](b)th[right](c))tr(td[left](code(x|y))td[center](|)td[right]()))",
    "a | b\n-|-|-": "p(a | b\n-|-|-)",
    f"([it]({WIKI}))": f"p((a[{WIKI}](it)))",
    f"(see {WIKI}).": f"p((see a[{WIKI}]({WIKI})).)",
    '[*a*](https://a.example "A \\"b\\"")': 'p(a[https://a.example A "b"](em(a)))',
    "[a][1] ![b](https://b.example)\n\n[1]: <https://a.example>": "p(a[https://a.example](a) "
    "a[https://b.example](b))",
    "__a__ ***b*** *c **d*** ~~e~~": "p(strong(a) em(strong(b)) em(c strong(d)) del(e))",
    "snake_case_name, 2 * 3 * 4, \\*a\\*, `` ` ``": "p(snake_case_name, 2 * 3 * 4, *a*, code(`))",
    "**注意：**这": "p(strong(注意：)这)",
    "a  \nb &lt;&#x62;&gt; &nothing;": "p(abr()b <b> &nothing;)",
    f"{MARKUP} [a](javascript:alert(3))": f"p({MARKUP} [a](javascript:alert(3)))",
}

# Draws each text whole, and again as if it had streamed in by the character.
SHOW = """texts => texts.map((text) => {
  const short = (node) => {
    if (node instanceof Text) return node.data;
    if (node.matches("figure")) {
      return `code[${node.querySelector("span").textContent}](${node.lastChild.textContent})`;
    }
    const detail = [node.getAttribute("href"), node.title, node.start, node.style.textAlign];
    const shown = detail.filter(Boolean).join(" ");
    return `${node.localName}${shown && `[${shown}]`}(${inner(node)})`;
  };
  const inner = (node) => [...node.childNodes].map(short).join("");
  const [whole, streamed] = [element("div", {}), element("div", {})];
  patch(whole, markdown(text));
  for (let end = 0; end <= text.length; end++) patch(streamed, markdown(text.slice(0, end)));
  return [inner(whole), inner(streamed)];
})"""


class Markdown(browsing.TestCase):
    def test_it_follows_commonmark_and_githubs_tables(self):
        shown = self.open(self.serve()).evaluate(SHOW, list(CASES))
        for (text, wanted), both in zip(CASES.items(), shown, strict=True):
            with self.subTest(text):
                self.assertEqual(both, [wanted, wanted])

    def test_any_text_streams_to_what_it_shows_whole_and_loses_no_word(self):
        marks = ["\n", "\n\n", " ", "    ", "\t", "> ", "- ", "1. ", "```\n", "`a", "*", "**", "_"]
        marks += ["|", "\n-|-\n", "[", "]", "(", ")", "](https://a.example)", "\\", "#", "~~a", "<"]
        generator = random.Random(1)
        pieces = marks + [" word "] * 6
        texts = ["".join(generator.choices(pieces, k=20)) for _ in range(200)]
        page = self.open(self.serve())
        for text, (whole, streamed) in zip(texts, page.evaluate(SHOW, texts), strict=True):
            self.assertEqual(streamed, whole, text)
            self.assertEqual(whole.count("word"), text.count("word"), text)
        deep = [f"{mark * 20_000}word{mark * 20_000}" for mark in ("> ", "- ", "*", "*a ", "![")]
        draw = "text => (patch($('log'), markdown(text)), $('log').textContent.includes('word'))"
        self.assertEqual([page.evaluate(draw, text) for text in deep], [True] * len(deep))

    def test_a_reply_is_rendered_and_markup_stays_text(self):
        page = self.open(self.serve(script=["Some **bo", "ld** ", MARKUP]))
        self.exchange(page, MARKUP)
        self.expect_turns(page, [MARKUP, f"Some bold {MARKUP}"])
        expect(page.locator("#log strong")).to_have_text("bold")
        expect(page.locator("#log :is(img, script)")).to_have_count(0)

    def test_copy_works_while_its_block_streams_and_over_plain_http(self):
        script = ["```sh\none", "\ntwo", "\nthree\n```"]
        server = self.serve("--allow-host", browsing.ELSEWHERE, script=script)
        for host in "127.0.0.1", browsing.ELSEWHERE:
            page = self.open(server, host=host)
            self.assertEqual(page.evaluate("isSecureContext"), host != browsing.ELSEWHERE)
            allow_tokens(page, 1)
            self.ask(page, host)
            button(page.locator(".question"), "Copy").click()
            expect(button(page, "Copied")).to_be_visible()
            self.assertEqual(clipboard(page), host)
            block = page.locator("figure")
            button(block, "Copy").hover()
            page.mouse.down()
            allow_tokens(page, 1)
            expect(block).to_contain_text("two")
            page.mouse.up()
            expect(button(block, "Copied")).to_be_visible()
            self.assertEqual(clipboard(page), "one\ntwo")
