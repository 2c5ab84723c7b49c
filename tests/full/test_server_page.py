"""The web page, in headless Chromium: its conversation, its failures and its panel."""

import re
import signal

from playwright.sync_api import expect

import browsing
import serving
from browsing import ANSWER, allow_tokens, box, button, clipboard

LONG_PROMPT = "1234 " * 30_000
SLOW = ("--ctx", 200_000, "--batch", 64)
"""With these, `LONG_PROMPT` keeps the server busy."""


def turn(page, index):
    return page.locator("article").nth(index)


class Conversation(browsing.TestCase):
    def test_a_message_longer_than_the_context_returns_to_the_box(self):
        page = self.open(self.serve("--ctx", 256))
        self.exchange(page, "x1" * 300)
        expect(page.get_by_role("alert")).to_contain_text("too long")
        page.reload()
        expect(box(page)).to_have_value("x1" * 300)
        self.assertEqual(self.exchange(page, "Hi"), ["Hi"])
        self.exchange(page, "x1" * 300)
        self.sent_by(page, page.get_by_role("button", name="Leave out the older half").click)
        expect(page.get_by_role("alert")).to_contain_text("Shorten")
        self.assertEqual(self.exchange(page, "Again"), ["Hi", ANSWER, "Again"])

    def test_a_full_context_offers_a_way_on(self):
        page = self.open(self.serve("--ctx", 256))
        one, two, three = (digit * 70 for digit in "123")
        for text in one, two, three:
            self.exchange(page, text)
        expect(button(page, "Start another chat")).to_be_visible()
        trim = page.get_by_role("button", name="Leave out the older half")
        self.assertEqual(self.sent_by(page, trim.click), [two, ANSWER, three])
        self.expect_turns(page, [one, ANSWER, two, ANSWER, three, ANSWER])
        expect(turn(page, 0)).to_contain_text("Not sent along")
        self.assertNotIn(one, self.exchange(page, "4"))

    def test_a_reply_that_fills_the_context_offers_a_way_on(self):
        server = self.serve("--ctx", 256, script=[f" w{n}" for n in range(60)])
        page = self.open(server)
        self.exchange(page, "1" * 70)
        self.exchange(page, "2" * 50)
        expect(page.get_by_role("alert")).to_contain_text("The context is full")
        self.sent_by(page, page.get_by_role("button", name="Leave out the older half").click)
        expect(page.locator(".answer").last).to_contain_text("w59")

    def test_any_message_can_be_edited_deleted_and_copied(self):
        page = self.open(self.serve())
        for text in "one", "two", "three":
            self.exchange(page, text)
        for index, text in (2, "two"), (1, ANSWER):
            button(turn(page, index), "Copy").click()
            expect(button(turn(page, index), "Copied")).to_be_visible()
            self.assertEqual(clipboard(page), text)
        button(turn(page, 1), "Edit").click()
        page.get_by_label("Edited text").fill("mine")
        button(page, "Save").click()
        button(turn(page, 2), "Edit").click()
        page.get_by_label("Edited text").fill("2")
        self.assertEqual(self.sent_by(page, button(page, "Resend").click), ["one", "mine", "2"])
        self.expect_turns(page, ["one", "mine", "2", ANSWER])
        button(turn(page, 0), "Delete").click()
        button(page, "Undo").click()
        button(turn(page, 1), "Delete").dblclick()
        self.assertEqual(self.exchange(page, "3"), ["one\n\n2", ANSWER, "3"])
        button(page, "Before an edit: one").click()
        self.expect_turns(page, ["one", "mine", "two", ANSWER, "three", ANSWER])

    def test_a_reload_keeps_the_question_the_partial_reply_and_the_draft(self):
        page = self.open(self.serve())
        self.exchange(page, "line\n" * 100)
        allow_tokens(page, 2)
        self.ask(page, "question")
        expect(page.locator(".answer").last).to_have_text("Grüße,")
        box(page).fill("draft")
        page.reload()
        self.expect_turns(page, ["line " * 100, ANSWER, "question", "Grüße,"])
        expect(box(page)).to_have_value("draft")
        expect(page.locator("footer").last).to_be_in_viewport()
        expect(page.locator("footer").last).to_contain_text("Unfinished")

    def test_a_reply_stays_until_its_replacement_starts(self):
        server = self.serve()
        page = self.open(server)
        self.exchange(page)
        allow_tokens(page, 0)
        button(page, "Regenerate").click()
        expect(button(page, "Stop")).to_be_visible()
        self.expect_turns(page, ["Hello", ANSWER])
        allow_tokens(page, 1)
        self.expect_turns(page, ["Hello", "Gr"])
        allow_tokens(page)
        expect(button(page, "Send")).to_be_enabled()
        html = server.fetch("/").text  # For the reload, which finds no server.
        page.route(page.url, lambda route: route.fulfill(body=html, content_type="text/html"))
        server.stop()
        button(page, "Regenerate").click()
        expect(page.get_by_role("alert")).to_contain_text("cannot be reached")
        button(turn(page, 0), "Edit").click()
        page.get_by_label("Edited text").fill("Hullo")
        self.sent_by(page, button(page, "Resend").click)
        page.reload()
        expect(page.get_by_label("Edited text")).to_have_value("Hullo")
        button(page, "Cancel").click()
        self.expect_turns(page, ["Hello", ANSWER])

    def test_what_got_no_answer_is_not_sent_along(self):
        page = self.open(self.serve())
        self.exchange(page, "one")
        page.route(f"**{serving.CHAT}", lambda route: route.abort(), times=1)
        self.exchange(page, "failed")
        expect(button(turn(page, 3), "Copy")).to_have_count(0)
        allow_tokens(page, 0)
        self.ask(page, "stopped")
        button(page, "Stop").click()
        expect(page.locator("footer").last).to_contain_text("Stopped")
        allow_tokens(page)
        self.assertEqual(self.exchange(page, "two"), ["one", ANSWER, "two"])

    def test_a_double_click_on_send_does_not_stop_the_reply(self):
        page = self.open(self.serve())
        allow_tokens(page, 1)
        box(page).fill("Hello")
        button(page, "Send").dblclick()
        self.expect_turns(page, ["Hello", "Gr"])
        allow_tokens(page)
        self.expect_turns(page, ["Hello", ANSWER])

    def test_reasoning_is_folded_and_an_open_fold_stays_open(self):
        page = self.open(self.serve(script=["<think>", "Plan", " it.", "</think>", "Done"]))
        allow_tokens(page, 1)
        self.ask(page)
        thoughts = page.locator(".reasoning div")
        expect(thoughts).to_have_text("Plan")
        expect(thoughts).to_be_hidden()
        page.locator(".reasoning summary").press("Enter")
        allow_tokens(page)
        self.expect_turns(page, ["Hello", "Done"])
        expect(thoughts).to_have_text("Plan it.")
        expect(thoughts).to_be_visible()

    def test_a_long_prompt_shows_progress_and_a_reload_or_escape_stops_the_work(self):
        server = self.serve(*SLOW)
        page = self.open(server)
        self.ask(page, LONG_PROMPT)
        expect(page.get_by_role("progressbar")).to_be_visible()
        page.reload()
        expect(page.locator("footer")).to_contain_text("Unfinished")
        server.wait_until(running=0)
        button(page, "Regenerate").click()
        expect(page.get_by_role("progressbar")).to_be_visible()
        page.keyboard.press("Escape")
        expect(page.locator("footer")).to_contain_text("Stopped")
        server.wait_until(running=0)


class Chats(browsing.TestCase):
    def test_earlier_chats_can_be_reopened_exported_and_deleted(self):
        server = self.serve()
        page = self.open(server)
        allow_tokens(page, 1)
        self.ask(page, "first")
        box(page).fill("draft")
        button(page, "New chat").click()
        self.expect_turns(page, [])
        allow_tokens(page)
        self.assertEqual(self.exchange(page, "second"), ["second"])
        page.close()
        page = self.open(server)
        button(page, "first").click()
        self.expect_turns(page, ["first", ANSWER])
        expect(box(page)).to_have_value("draft")
        entry = page.get_by_role("listitem").filter(has_text="first")
        with page.expect_download() as download:
            button(entry, "Export").click()
        wanted = f"## User\n\nfirst\n\n## Assistant\n\n{ANSWER}\n\n## Draft\n\ndraft\n"
        self.assertEqual(download.value.path().read_text("utf-8"), wanted)
        button(entry, "Delete").click()
        button(page, "Undo").click()
        self.expect_turns(page, ["first", ANSWER])
        button(entry, "Delete").click()
        page.reload()
        expect(page.locator("#chats .title")).to_have_text(["second"])

    def test_two_tabs_do_not_overwrite_each_other(self):
        server = self.serve()
        one, two = self.open(server), self.open(server)
        self.exchange(one, "shared")
        self.exchange(two, "own")
        button(two, "shared").click()
        self.exchange(two, "from two")
        start = ["shared", ANSWER, "from two", ANSWER]
        self.expect_turns(one, start)
        for page, draft in (one, "1"), (two, "2"):
            box(page).fill(draft)
        one.reload()
        expect(box(one)).to_have_value("1")
        # While the first tab waits for a reply, the second changes the same chat.
        allow_tokens(one, 0)
        self.ask(one, "left")
        expect(two.locator(".user").last).to_have_text("left")
        self.exchange(two, "right")
        allow_tokens(one)
        expect(one.get_by_role("status")).to_contain_text("Both versions")
        expect(button(one, "Send")).to_be_enabled()
        for page, end in (one, ["left", ANSWER]), (two, ["left", "", "right", ANSWER]):
            page.reload()
            self.expect_turns(page, start + end)
            expect(page.locator("#chats .title")).to_have_count(3)

    def test_full_storage_is_reported_and_deleting_a_chat_makes_room(self):
        page = self.open(self.serve())
        self.exchange(page, "old " * 200)
        button(page, "New chat").click()
        page.evaluate("""() => {
          for (let size = 1 << 22, key = 0; size >= 1; key++) {
            try { localStorage.setItem(key, "x".repeat(size)); } catch { size /= 2; }
          }
        }""")
        self.exchange(page, "new")
        self.expect_turns(page, ["new", ANSWER])
        expect(page.get_by_role("alert")).to_contain_text("storage is full")
        button(page.get_by_role("listitem").filter(has_text="old"), "Delete").click()
        expect(page.get_by_role("alert")).to_have_count(0)
        page.reload()
        self.expect_turns(page, ["new", ANSWER])


class Failures(browsing.TestCase):
    """All on the narrowest phone."""

    def expect_alert(self, page, text):
        alert = page.get_by_role("alert")
        expect(alert).to_contain_text(text)
        expect(alert).to_be_in_viewport(ratio=0.99)

    def test_a_missing_a_wrong_and_a_mangled_key_are_told_apart(self):
        page = self.open(self.serve("--api-key", "it's"), width=320)
        self.exchange(page)
        self.expect_alert(page, "needs an API key")
        for key, cause in ("other", "not the one"), ("it\u2019s", "U+2019"):
            button(page, "Open Settings").click()
            page.get_by_label("API key").fill(key)
            expect(page.get_by_label("API key")).to_have_attribute("aria-invalid", "true")
            button(page, "Panel").click()
            button(page, "Regenerate").click()
            self.expect_alert(page, cause)
        button(page, "Open Settings").click()
        page.get_by_label("API key").fill("it's")
        button(page, "Panel").click()
        button(page, "Regenerate").press("Enter")
        self.expect_turns(page, ["Hello", ANSWER])

    def test_a_setting_out_of_range_is_marked_at_its_field(self):
        page = self.open(self.serve(), width=320)
        button(page, "Panel").click()
        page.get_by_text("Settings", exact=True).press("Enter")
        field = page.get_by_label("Top-p")
        field.fill("5")
        page.get_by_label("Max tokens").fill("2")
        expect(field).to_have_accessible_description("Enter a number from 0 to 1.")
        page.reload()
        self.ask(page)
        self.expect_alert(page, "Top-p is out of range")
        expect(box(page)).to_have_value("Hello")
        button(page, "Open Settings").click()
        expect(field).to_be_focused()
        field.fill("0.5")
        expect(field).to_have_attribute("aria-invalid", "false")
        button(page, "Panel").click()
        button(page, "Send").click()
        expect(page.locator("footer")).to_contain_text("cut off at the token limit")

    def test_a_killed_server_is_named(self):
        server = self.serve(*SLOW)
        page = self.open(server, width=320)
        self.ask(page, LONG_PROMPT)
        expect(page.get_by_role("progressbar")).to_be_visible()
        server.process.kill()
        self.expect_alert(page, "The connection broke")
        button(page, "Regenerate").click()
        self.expect_alert(page, "cannot be reached. Check that pulsar serve is running")

    def test_a_frozen_server_is_named_and_the_reply_comes_when_it_thaws(self):
        server = self.serve()
        page = self.open(server, width=320)
        server.process.send_signal(signal.SIGSTOP)
        self.ask(page)
        self.expect_alert(page, "stopped responding")
        server.process.send_signal(signal.SIGCONT)
        self.expect_turns(page, ["Hello", ANSWER])
        expect(page.locator("#notices p")).to_have_count(0)

    def test_a_wait_and_a_full_queue_are_named(self):
        server = self.serve(*SLOW, "--parallel", 1, "--queue", 1)
        busy = {"messages": [{"role": "user", "content": LONG_PROMPT}], "stream": True}
        running = server.send(serving.CHAT, busy | {"ignore_eos": True})
        server.wait_until(running=1)
        waiting, refused = self.open(server, width=320), self.open(server, width=320)
        self.ask(waiting)
        expect(waiting.locator("#activity")).to_contain_text("Waiting")
        self.ask(refused)
        self.expect_alert(refused, "queue is full")
        running.close()
        self.expect_turns(waiting, ["Hello", ANSWER])
        button(refused, "Regenerate").click()
        self.expect_turns(refused, ["Hello", ANSWER])


class Panel(browsing.TestCase):
    def test_the_figures_are_this_conversations(self):
        server = self.serve("--ctx", 4096)
        page = self.open(server)
        wanted = f"{server.chat()['usage']['total_tokens']} / 4096"
        expect(page.locator("#context")).to_have_text("0 / 4096")
        expect(page.locator("#decode")).to_have_text("–")
        self.exchange(page)
        expect(page.locator("#context")).to_have_text(wanted)
        figures = page.locator("dd").all_inner_texts()
        self.assertIn(figures[0], page.locator("footer").inner_text())
        server.chat([{"role": "user", "content": "another user " * 50}])
        with page.expect_response("**/stats/experts"):
            page.reload()
        expect(page.locator("dd")).to_have_text(figures)

    def test_the_maps_text_follows_the_server(self):
        server = self.serve()
        page = self.open(server)
        page.locator("#map").press("ArrowDown")
        server.chat([{"role": "user", "content": "".join(map(chr, range(33, 127)))}])
        picks = server.json("/stats/experts")["layers"][1]["picks"][0]
        self.assertGreater(picks, 1)
        expect(page.locator("#cell")).to_have_text(f"Layer 1, expert 0: RAM, picked {picks} times.")
        page.locator("#map").hover()
        for text in "A row is a layer", re.compile("^Layer$"), re.compile("^Expert$"):
            expect(page.get_by_text(text)).to_be_visible()
        server.stop()
        expect(page.locator("#cell")).to_contain_text("Out of date")

    def test_a_giant_map_zooms_until_one_expert_can_be_pointed_at(self):
        layer = {"tiers": "vrdd" * 64, "picks": list(range(256))}
        giant = {"layers": [layer | {"layer": 3 + row} for row in range(75)]}
        self.browser.route("**/stats/experts", lambda route: route.fulfill(json=giant))
        page = self.open(self.serve(), width=320)
        button(page, "Panel").click()
        for _ in range(5):
            button(page, "Zoom in").click()
        expect(button(page, "Zoom in")).to_be_disabled()
        page.locator("#viewport").evaluate("node => node.scrollTo(1e6, 1e6)")
        canvas = page.locator("#map")
        size = canvas.bounding_box()
        for back, text in (4, "255: Disk"), (20, "255: Disk"), (52, "253: RAM"):
            canvas.hover(position={"x": size["width"] - back, "y": size["height"] - 12})
            expect(page.locator("#cell")).to_contain_text(f"Layer 77, expert {text}")
        page.set_viewport_size({"width": 1200, "height": 760})
        button(page, "Full window").click()
        serving.wait_for(lambda: canvas.bounding_box()["width"] > 1000)

    def test_it_fits_a_phone(self):
        wide = "wide" * 40
        script = [f"{wide}\n\na|{wide}\n-|-\n\n```\n{wide}\n```"]
        page = self.open(self.serve(script=script), width=320)
        self.exchange(page, wide)
        for name in "html", "header", "#log":
            self.assertEqual(page.locator(name).evaluate("node => node.scrollWidth"), 320)
        for name, shown in ("Panel", "#map"), ("Chats", "#chats .title"):
            button(page, name).click()
            expect(page.locator(shown)).to_be_in_viewport(ratio=0.99)
        button(page, wide[:80]).click()
        expect(box(page)).to_be_in_viewport(ratio=0.99)
