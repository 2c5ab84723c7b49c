"""The web page, in headless Chromium."""

import shutil
import unittest

from playwright.sync_api import expect, sync_playwright

import serving

CHROMIUM = (
    shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
)
MARKUP = "<img src=x onerror=alert(1)><script>alert(2)</script>"
SCRIPT = (
    *("<think>", "Plan it.", "</think>"),
    "# Title\nSome **bold**, *slanted* and `coded` snake_case_name.\n\n",
    "1. one\n   - inner\n2. two\n\n| a | b |\n|---|---|\n| 1 | 2 |\n\n```py",
    f"thon\nif a < b:\n    print('{'wide ' * 40}')\n```\n",
    f"{MARKUP} [bad](javascript:alert(3)) [good](https://example.com/)",
)


@unittest.skipUnless(CHROMIUM, "Chromium is not installed")
class Page(serving.TestCase):
    def open(self, server, width=1200):
        """The page, which must raise no error, open no dialog and ask no other server."""
        playwright = sync_playwright().start()
        self.addCleanup(playwright.stop)
        browser = playwright.chromium.launch(executable_path=CHROMIUM)
        self.addCleanup(browser.close)
        page = browser.new_page(viewport={"width": width, "height": 760})
        expect.set_options(timeout=1000 * serving.PATIENCE_SECONDS)
        faults = []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
        page.on("request", lambda sent: sent.url.startswith(server.url) or faults.append(sent.url))
        self.addCleanup(self.assertEqual, faults, [])
        page.goto(server.url)
        return page

    def ask(self, page, text="Hello"):
        page.get_by_label("Message").fill(text)
        page.keyboard.press("Enter")

    def test_markdown_is_rendered_and_markup_stays_text(self):
        page = self.open(self.serve(script=SCRIPT))
        self.ask(page, MARKUP)
        expect(page.locator("footer")).to_contain_text("8 tokens")
        for selector, text in [
            ("h2", "Title"),
            ("strong", "bold"),
            ("em", "slanted"),
            ("p code", "coded"),
            ("ol > li > ul > li", "inner"),
            ("td:last-child", "2"),
            ("a", "good"),
            ("figcaption span", "python"),
            (".user", MARKUP),
        ]:
            self.assertEqual(page.locator(f"#log {selector}").all_inner_texts(), [text])
        self.assertIn(MARKUP, page.locator(".answer").inner_text())
        self.assertEqual(page.locator("#log :is(img, script)").count(), 0)
        expect(page.get_by_text("Plan it.")).to_be_hidden()
        page.locator(".reasoning summary").press("Enter")
        expect(page.get_by_text("Plan it.")).to_be_visible()

    def test_settings_regenerate_and_the_map_work_by_keyboard(self):
        page = self.open(self.serve("--api-key", "sesame"))
        self.ask(page)
        expect(page.get_by_role("alert")).to_contain_text("API key")
        page.get_by_text("Settings", exact=True).press("Enter")
        page.get_by_label("API key").fill("sesame")
        page.get_by_label("Max tokens").fill("2")
        page.get_by_role("button", name="Regenerate").press("Enter")
        expect(page.locator("footer")).to_contain_text("cut off")
        page.reload()
        expect(page.locator(".answer")).to_have_text("Grüße,")
        expect(page.locator("#tiers")).to_contain_text("RAM")
        page.locator("#map").press("ArrowDown")
        expect(page.locator("#cell")).to_contain_text("Layer 1, expert 0")

    def test_a_long_prompt_shows_progress_and_escape_stops_the_work(self):
        server = self.serve("--ctx", 200_000, "--batch", 64)
        page = self.open(server)
        self.ask(page, "1234 " * 30_000)
        expect(page.get_by_role("progressbar")).to_be_visible()
        page.keyboard.press("Escape")
        expect(page.locator("footer")).to_contain_text("Stopped")
        server.wait_until(running=0)

    def test_it_fits_a_phone(self):
        page = self.open(self.serve(script=SCRIPT), width=360)
        self.ask(page)
        expect(page.locator("footer")).to_contain_text("tokens")
        for name in "html", "#log":
            self.assertEqual(page.locator(name).evaluate("node => node.scrollWidth"), 360)
        page.get_by_role("button", name="Panel").click()
        expect(page.locator("#map")).to_be_in_viewport()
