"""What the page's tests share: headless Chromium, and a way to hold a reply part-way."""

import functools
import shutil
import unittest

from playwright.sync_api import expect, sync_playwright

import serving

CHROMIUM = (
    shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
)
ELSEWHERE = "pulsar.test"
"""A name for the loopback address that the browser does not trust as it does localhost."""
ANSWER = "Grüße, world!"

# Passes the real stream on, an event at a time, until `window.tokens` pieces of text have gone by.
_VALVE = """
window.tokens = Infinity;
const realFetch = fetch;
window.fetch = async (path, options) => {
  const response = await realFetch(path, options);
  if (window.tokens === Infinity || options.method !== "POST" || !response.ok) return response;
  const events = (await response.text()).split(/(?<=\\n\\n)/);
  const pull = async (stream) => {
    const isText = /content":"[^"]/.test(events[0]);
    while (isText && window.tokens <= 0) {
      options.signal.throwIfAborted();
      await new Promise((resolve) => setTimeout(resolve, 10));
    }
    window.tokens -= isText;
    if (events.length) stream.enqueue(new TextEncoder().encode(events.shift()));
    else stream.close();
  };
  return new Response(new ReadableStream({ pull }));
};
"""


def button(place, name):
    return place.get_by_role("button", name=name, exact=True)


def box(page):
    return page.get_by_label("Message")


def allow_tokens(page, count="Infinity"):
    """Holds replies back once this many more tokens have reached the page."""
    page.evaluate(f"window.tokens = {count}")


def clipboard(page):
    """Pastes, which needs no permission."""
    box(page).fill("")
    box(page).press("Control+V")
    return box(page).input_value()


@unittest.skipUnless(CHROMIUM, "Chromium is not installed")
class TestCase(serving.TestCase):
    @functools.cached_property
    def browser(self):
        playwright = sync_playwright().start()
        self.addCleanup(playwright.stop)
        rule = f"--host-resolver-rules=MAP {ELSEWHERE} 127.0.0.1"
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=[rule])
        self.addCleanup(browser.close)
        expect.set_options(timeout=1000 * serving.PATIENCE_SECONDS)
        context = browser.new_context()
        context.set_default_timeout(1000 * serving.PATIENCE_SECONDS)
        context.add_init_script(_VALVE)
        return context

    def open(self, server, width=1200, host="127.0.0.1"):
        """A tab, which must raise no error, open no dialog and ask no other server."""
        page, url, faults = self.browser.new_page(), f"http://{host}:{server.port}", []
        page.set_viewport_size({"width": width, "height": 760 if width > 400 else 568})
        page.on("pageerror", lambda error: faults.append(error))
        page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
        page.on("request", lambda sent: sent.url.startswith(url) or faults.append(sent.url))
        self.addCleanup(self.assertEqual, faults, [])
        page.goto(url)
        return page

    def ask(self, page, text="Hello"):
        box(page).fill(text)
        box(page).press("Enter")

    def exchange(self, page, text="Hello"):
        """Asks, waits for the end, and returns the texts that were sent."""
        return self.sent_by(page, lambda: self.ask(page, text))

    def sent_by(self, page, act):
        with page.expect_request(f"**{serving.CHAT}") as sent:
            act()
        expect(button(page, "Send")).to_be_enabled()
        return [message["content"] for message in sent.value.post_data_json["messages"]]

    def expect_turns(self, page, texts):
        expect(page.locator(".user, .answer")).to_have_text(texts)
