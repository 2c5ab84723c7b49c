"""Templates render as jinja2 does, and --chat and --json-schema keep their promises."""

import json
import os
import pty
import re
import signal
import subprocess
import time

import harness

CASES = harness.TESTS / "chat"
ZONE = os.environ.get("TZ")
SCHEMA = {
    "type": "object",
    "properties": {
        "id": {"type": "string", "pattern": "^[A-C]{2}-\\d$"},
        "size": {"type": "integer", "minimum": 17, "maximum": 23},
        "tags": {"type": "array", "items": {"enum": ["a", "é"]}, "minItems": 1, "maxItems": 2},
    },
    "required": ["id", "size", "tags"],
}


class Templates(harness.TestCase):
    def test_the_language_renders_as_in_jinja2(self):
        template = self.scratch / "template.jinja"
        command = ["template", "--template-file", template, "-f", CASES / "variables.json"]
        for case in map(json.loads, (CASES / "language.jsonl").read_bytes().splitlines()):
            with self.subTest(case["name"]):
                template.write_bytes(case["source"].encode())
                if "error" in case:
                    self.refusal(*command)
                    continue
                before, text = time.localtime(), self.pulsar(*command, env={"TZ": ZONE}).stdout
                moments = [before, time.localtime()]
                self.assertIn(text, [dated(case["expected"], moment) for moment in moments])

    def test_a_model_lends_its_own_template(self):
        variables = json.dumps({"messages": [{"role": "user", "content": "Marco"}]})
        done = self.pulsar("template", "-m", self.model("qwen3moe"), "-f", "-", stdin=variables)
        self.assertIn("Marco", done.stdout)


def dated(text, moment):
    return re.sub("@@now:(.*?)@@", lambda mark: time.strftime(mark[1], moment), text)


class Chat(harness.TestCase):
    def converse(self, lines, *arguments, status=0):
        """The result of each reply, and stderr."""
        command = ["-m", self.model("qwen3moe"), "--chat", "--json", "--temp", 0, *arguments]
        done = self.pulsar(*command, stdin="".join(line + "\n" for line in lines), status=status)
        return [json.loads(line) for line in done.stdout.split("\n")[:-1]], done.stderr

    def test_each_turn_computes_only_what_is_new(self):
        held = "--json-schema", json.dumps(SCHEMA)
        replies, _ = self.converse(["one", "two", "three"], *held)
        self.assertEqual(len(replies), 3)
        for earlier, later in zip(replies, replies[1:], strict=False):
            computed = len(earlier["prompt_tokens"]) + earlier["generated_tokens"] - 1
            self.assertEqual(later["reused_tokens"], computed)

    def test_a_schema_does_not_lead_a_model_that_never_reasons_into_reasoning(self):
        replies, _ = self.converse(["one", "two", "three"], "--json-schema", json.dumps(SCHEMA))
        self.assertEqual([reply.get("reasoning") or "" for reply in replies], [""] * 3)

    def test_commands_edit_the_history(self):
        lines = ["one", "two", "/retry", "/undo", "two", "/clear", "one", "/exit", "unread"]
        replies, _ = self.converse(lines, "-n", 3, "--system", "Be brief.")
        one, two, retried, again, afresh = (reply["prompt_tokens"] for reply in replies)
        self.assertEqual([retried, again, afresh], [two, two, one])

    def test_lines_can_be_joined_into_one_message(self):
        (joined, fenced), _ = self.converse(["a\\", "b", "/clear", '"""', "a", "b", '"""'], "-n", 1)
        (given,), _ = self.converse([], "-n", 1, "-p", "a\nb")
        self.assertEqual(joined["prompt_tokens"], given["prompt_tokens"])
        self.assertEqual(fenced["prompt_tokens"], given["prompt_tokens"])

    def test_a_fence_that_is_indented_further_is_text(self):
        code = ["def f():", '    """', "    Does nothing.", '    """']
        (given,), _ = self.converse([], "-n", 1, "-p", "\n".join(code))
        for fence in '"""', '  """ ':
            replies, _ = self.converse([fence, *code, fence], "-n", 1)
            self.assertEqual([it["prompt_tokens"] for it in replies], [given["prompt_tokens"]])

    def test_piped_lines_read_the_same_in_every_marked_encoding(self):
        def prompts(encoding):
            command = ["-m", self.model("qwen3moe"), "--chat", "--json", "--temp", 0, "-n", 1]
            done = self.pulsar(*command, stdin="\ufeffÜ\u010a\r\nb\r\n".encode(encoding))
            return [json.loads(line)["prompt_tokens"] for line in done.stdout.split("\n")[:-1]]

        want = prompts("utf-8")
        self.assertEqual((len(want), prompts("utf-16-le"), prompts("utf-16-be")), (2, want, want))

    def test_stdin_that_a_prompt_leaves_unread_is_noted_and_left_alone(self):
        command = [harness.BINARY, "-m", self.model("qwen3moe"), "-p", "x", "-n", "1"]
        for mode, data in ([], b"text"), (["--chat"], b"text"), (["--chat"], b""):
            reader, writer = os.pipe()
            self.addCleanup(os.close, reader)
            os.write(writer, data)
            streams = {"stdin": reader, "capture_output": True, "timeout": harness.HANG_SECONDS}
            done = subprocess.run(command + mode, env=self.environment(), check=True, **streams)
            os.close(writer)
            self.assertEqual((b"-f -" in done.stderr, os.read(reader, 9)), (bool(data), data))

    def test_a_full_context_offers_a_way_on(self):
        lines = ["x" * 60, "y" * 60, "/trim", "z"]
        replies, stderr = self.converse(lines, "-n", 2, "--ctx", 128, status=1)
        self.assertIn("/trim", stderr)
        self.assertEqual(len(replies), 2)

    def test_ctrl_c_stops_the_reply_and_not_the_program(self):
        endless = json.dumps({"type": "string", "minLength": 10**6})
        command = [harness.BINARY, "-m", self.model("qwen3moe"), "--chat", "--json-schema", endless]
        keyboard, terminal = pty.openpty()
        self.addCleanup(os.close, keyboard)
        streams = {"stdin": terminal, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        with subprocess.Popen(
            [*command, "--ctx", "100000"],
            env=self.environment(),
            **streams,
        ) as chat:
            os.close(terminal)
            os.write(keyboard, b"go\n")
            while chat.stdout.read(1) not in (b'"', b""):
                pass
            chat.send_signal(signal.SIGINT)
            os.write(keyboard, b"/undo\n/exit\n")
            _, stderr = chat.communicate(timeout=harness.HANG_SECONDS)
        self.assertEqual(chat.returncode, 0, stderr)
        self.assertIn(b"took back", stderr)

    def test_a_template_that_never_shows_the_message_is_refused(self):
        template = self.scratch / "template"
        command = ["-m", self.model("qwen3moe"), "--chat", "-p", "x", "--template-file", template]
        for source in "User: {{ prompt }}", "{% for m in messages %}{{ m.role }}{% endfor %}", "{}":
            template.write_text(source)
            self.assertIn("never shows", self.refusal(*command))

    def test_a_template_may_come_in_a_models_json_settings(self):
        template, source = self.scratch / "template", '{{ "A" }}\n{{ messages[0].content | upper }}'
        prompts = []
        for text in source, json.dumps({"chat_template": source}):
            template.write_text(text)
            (reply,), _ = self.converse(["one"], "-n", 1, "--template-file", template)
            prompts.append(reply["prompt_tokens"])
        self.assertEqual(*prompts)
        template.write_text(json.dumps({"chat_template": [{"name": "rag", "template": source}]}))
        self.assertIn("not one template", self.converse([], "--template-file", template, status=1)[1])

    def test_chat_settings_are_refused_without_chat(self):
        self.assertIn("--chat", self.refusal("-m", "x", "-p", "x", "--system", "x", status=2))


@harness.on_hardware
class Schemas(harness.TestCase):
    def test_a_random_model_writes_what_the_schema_allows(self):
        command = ["-m", self.model("qwen3moe"), "-p", "Go", "--json-schema", json.dumps(SCHEMA)]
        for seed, mode in enumerate([[], ["--chat"]]):
            value = json.loads(self.pulsar(*command, *mode, "--temp", 1, "--seed", seed).stdout)
            self.assertRegex(value["id"], "^[A-C]{2}-[0-9]$")
            self.assertIn(value["size"], range(17, 24))
            self.assertIn(len(value["tags"]), [1, 2])
            self.assertLessEqual(set(value["tags"]), {"a", "é"})


class SchemaErrors(harness.TestCase):
    def test_a_keyword_that_cannot_be_enforced_is_named(self):
        schema = self.scratch / "schema.json"
        schema.write_text('{"contains": {}}')
        command = ["-m", self.model("qwen3moe"), "-p", "Go", "--json-schema", schema]
        self.assertIn("'contains'", self.refusal(*command))

    def test_a_schemas_path_may_start_at_home(self):
        (self.scratch / "schema.json").write_text('{"const": 7}')
        command = ["-m", self.model("qwen3moe"), "-p", "Go", "--json-schema=~/schema.json"]
        self.assertEqual(self.pulsar(*command, env={"HOME": self.scratch}).stdout.strip(), "7")

    def test_json_that_is_cut_short_is_a_failure(self):
        command = ["-m", self.model("qwen3moe"), "-p", "Go", "--json-schema", json.dumps(SCHEMA)]
        self.assertIn("cut short", self.refusal(*command, "-n", 3))
