"""`pulsar batch` answers each line once, as the server would, and loses or replaces nothing."""

import json
import os
import signal
import subprocess

import harness
import serving
from serving import CHAT, HELLO

TEXT = "Grüße, world!"
COMPLETIONS = "/v1/completions"


def line(custom_id, url=CHAT, **body):
    request = {"custom_id": custom_id, "url": url, "body": body or {"messages": HELLO}}
    return json.dumps(request, ensure_ascii=False)


class TestCase(harness.TestCase):
    def setUp(self):
        self.input, self.output = self.scratch / "in.jsonl", self.scratch / "out.jsonl"
        self.gguf = serving.scripted_model(self.scratch / "m.gguf", ["Gr", "üße,", " wor", "ld!"])

    def command(self, *more):
        files = ["-m", self.gguf, "-i", self.input, "-o", self.output]
        return ["batch", *files, "--threads", 1, "--ctx", 256, "--parallel", 8, *more]

    def write(self, lines):
        self.input.write_text("".join(f"{text}\n" for text in lines), encoding="utf-8")

    def results(self):
        results = map(json.loads, self.output.read_bytes().splitlines())
        return sorted(results, key=lambda result: result["line"])


class Answers(TestCase):
    def test_every_route_answers_and_a_bad_line_gets_its_number(self):
        self.write(
            [
                line("chat", messages=HELLO, stream=True),
                line("text", COMPLETIONS, prompt=["a", "b"], n=2),
                line("response", "/v1/responses", input="Hi"),
                line("message", "/v1/messages", messages=HELLO, max_tokens=9),
                line("count", "/v1/messages/count_tokens"),
                "",
                '{"custom_id": "cut',
                "[]",
                line("route", "/v1/embeddings"),
                line("field", messages=HELLO, temperature="hot"),
                line("long", COMPLETIONS, prompt=[1] * 300),
                json.dumps({"custom_id": "method", "method": "GET", "url": CHAT, "body": {}}),
            ]
        )
        totals = self.json(*self.command())
        results = self.results()
        chat, text, response, message, count = (r["response"]["body"] for r in results[:5])
        self.assertEqual(chat["choices"][0]["message"]["content"], TEXT)
        self.assertEqual([choice["text"] for choice in text["choices"]], [TEXT] * 4)
        self.assertEqual(response["output"][0]["content"][0]["text"], TEXT)
        self.assertEqual(message["content"][0]["text"], TEXT)
        self.assertEqual(
            count["input_tokens"], sum(n for key, n in message["usage"].items() if "input" in key)
        )
        statuses = [result["response"]["status_code"] for result in results]
        self.assertEqual(statuses, [200] * 5 + [400, 400, 404, 400, 400, 405])
        self.assertEqual([result["error"] for result in results[:5]], [None] * 5)
        for number, result in enumerate(results[5:], 7):
            self.assertRegex(result["error"]["message"], f"^line {number}: ")
        self.assertEqual([r["custom_id"] for r in results[4:8]], ["count", None, None, "route"])
        self.assertEqual([totals["requests"], totals["failed"]], [11, 6])
        self.assertEqual([totals["generated_tokens"], totals["decode"]["tokens"]], [35, 28])

    def test_sampled_replies_are_those_that_the_server_gives_one_by_one(self):
        self.gguf = self.model("qwen3moe")
        fields = {"temperature": 1, "top_p": 0.9, "logprobs": 1, "ignore_eos": True}
        bodies = [
            {"prompt": [5, 9, *range(n)], "seed": n, "max_tokens": 2 + n % 5, **fields}
            for n in range(20)
        ]
        self.write(line(n, COMPLETIONS, **body) for n, body in enumerate(bodies))
        self.pulsar(*self.command())
        server = serving.Server(self, self.gguf, "--threads", 1, "--ctx", 256)
        self.assertEqual(
            [result["response"]["body"]["choices"] for result in self.results()],
            [server.json(COMPLETIONS, body)["choices"] for body in bodies],
        )

    def test_a_file_reads_the_same_however_it_was_saved(self):
        lines = [line("é"), line("é"), json.dumps({"url": CHAT, "body": {"messages": HELLO}})]
        self.write(lines)
        self.pulsar(*self.command())
        self.assertEqual([result["custom_id"] for result in self.results()], ["é", "é", None])
        for encoding in "utf-8-sig", "utf-16":
            self.input.write_bytes("\r\n\r\n".join(lines).encode(encoding))
            totals = self.json(*self.command())
            self.assertEqual([totals["requests"], totals["done_earlier"]], [0, 3])
        self.input.write_bytes("\n".join([*lines, ""]).encode() + line("é").encode("latin-1"))
        self.pulsar(*self.command())
        self.assertRegex(self.results()[3]["error"]["message"], "line 4: .*iconv")


class Safety(TestCase):
    def test_after_a_kill_it_goes_on_and_repeats_nothing(self):
        count = 150
        self.write(
            line(n, COMPLETIONS, prompt=[n + 1], max_tokens=1 + n % 40, ignore_eos=True)
            for n in range(count)
        )
        command = [*map(str, [harness.BINARY, *self.command()])]
        with subprocess.Popen(command, env=self.environment(), stderr=subprocess.DEVNULL) as first:
            self.addCleanup(first.kill)
            serving.wait_for(lambda: self.output.exists() and self.output.stat().st_size > 2000)
            os.kill(first.pid, signal.SIGSTOP)
            os.waitid(os.P_PID, first.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
            if self.output.read_bytes().count(b"\n") < count:
                self.assertIn("another batch", self.refusal(*self.command()))
            first.kill()
        torn = self.output.read_bytes()[:-20]
        self.output.write_bytes(torn)
        kept = torn[: torn.rindex(b"\n") + 1]

        self.assertEqual(self.json(*self.command())["requests"], count - kept.count(b"\n"))
        self.assertTrue(self.output.read_bytes().startswith(kept))
        self.assertEqual([result["custom_id"] for result in self.results()], list(range(count)))

    def test_a_line_runs_again_once_a_script_or_an_editor_has_taken_its_result_out(self):
        self.write([line("a"), line("b"), line("c")])
        self.pulsar(*self.command())
        kept = "".join(json.dumps(r, sort_keys=True) + "\r\n" for r in self.results()[::2])
        self.output.write_bytes(kept.encode("utf-8-sig"))
        totals = self.json(*self.command())
        self.assertEqual([totals["requests"], totals["done_earlier"]], [1, 2])
        added = self.output.read_bytes().removeprefix(kept.encode("utf-8-sig"))
        self.assertEqual(json.loads(added)["custom_id"], "b")

    def test_a_line_that_the_disk_failed_is_left_for_the_next_run(self):
        self.write([line("a"), "[]"])
        faulty = ["--cache-gb", 0, "--no-warm", "--no-prefetch", "--disk-faults", "fail=2"]
        self.assertIn("line 1 is left", self.pulsar(*self.command(*faulty), status=1).stderr)
        self.pulsar(*self.command())
        self.assertEqual([r["response"]["status_code"] for r in self.results()], [200, 400])

    def test_it_replaces_neither_an_input_nor_other_results(self):
        def assert_refused(cause):
            before = self.output.read_bytes()
            self.assertIn(cause, self.refusal(*self.command()))
            self.assertEqual(self.output.read_bytes(), before)

        self.write([line("a"), line("b")])
        self.pulsar(*self.command())
        self.assertIn("model", self.refusal(*self.command("--alias", "another")))
        self.output.write_bytes(self.output.read_bytes() + b'{"id":"batch_req_3')
        for other in [line("a")], [line("b"), line("a")], [line("a"), line("b", input="Hi")]:
            self.write(other)
            assert_refused("another input")
        for notes in "my notes", '{"id":"batch_req_abc"}', "\0\0\0":
            self.output.write_text(notes)
            assert_refused("not a result")
        for target, cause in (self.input, "input"), (self.gguf, "model"):
            self.output.unlink()
            self.output.symlink_to(target)
            assert_refused(cause)
