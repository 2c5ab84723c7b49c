"""llama.cpp's command lines run, and mean here what they mean there."""

import os
import pty
import shlex
import subprocess
from pathlib import Path

import harness
import serving
from serving import HELLO

THINKS = ["<think>", "Hm.", " So.", "</think>", "Yes."]


class Flags(harness.TestCase):
    def setUp(self):
        self.file = self.model("qwen3moe")

    def outcome(self, line, command=()):
        result = self.json(*command, "-m", self.file, *shlex.split(line))
        keys = "text", "prompt_tokens", "context", "batch", "backend"
        return [result[key] for key in keys] + [result["memory"]["kv_cache_bytes"]]

    def refused(self, line):
        return self.refusal("-m", "absent.gguf", "-p", "a", *shlex.split(line), status=2)

    def test_synonyms_give_what_our_flags_give(self):
        template = self.scratch / "template.jinja"
        template.write_text("{{ word }}{% for m in messages %}{{ m.content }};{% endfor %}")
        for theirs, ours in [
            ("--ctx-size 64 --n-predict 5 -ub 4 -no-cnv", "--ctx 64 -n 5 --batch 4"),
            ("--temperature 2 -s 7 --top_k 9", "--temp 2 --seed 7 --top-k 9"),
            ("-c 0 -s -1 -t -1 --top-k -1 -np 1", ""),
            ("-c 40 -n -1 --ignore-eos", "-c 40 -n 99 --ignore-eos"),
            ("-ctk q4_0 --cache-type-v q4_0", "--kv q4_0"),
            ("-ngl 0 -mg 0 --cache-ram 64", "--gpu off --reuse-gb 64MiB"),
            ("-j '{\"const\": 3}'", "--json-schema '{\"const\": 3}'"),
            ("-cnv -n 3 --temp 0", "--chat -n 3 --temp 0"),
            ("-sys Be -n 3 --temp 0", "--chat --system Be -n 3 --temp 0"),
            (
                f'--chat-template-file {template} --chat-template-kwargs \'{{"word": "X;"}}\' -n 0',
                f"--chat --template-file {template} --system X -n 0",
            ),
            (r"-e -p 'a\nb\\n'", "-p 'a\nb\\n'"),
        ]:
            with self.subTest(theirs):
                got = self.outcome(f"-p hello {theirs}", ["cli"])
                self.assertEqual(got, self.outcome(f"-p hello {ours}"))

    def test_a_draft_type_turns_its_drafter_on(self):
        run = ["-m", self.file, "-p", "a", "-n", 2]
        note = self.pulsar(*run, "--mtp").stderr.splitlines()[0]
        self.assertIn("nextn", note)
        self.assertIn(note, self.pulsar(*run, "--spec-type", "draft-mtp").stderr)

    def test_tuning_gets_one_note_and_changes_nothing(self):
        run = ["-m", self.file, "-p", "hello", "-n", 4]
        tuning = "-ngl 99 -ot exps=CPU --cpu-moe --n-cpu-moe 9 --fit on -fa -b 64 -sm row -ts 1,1"
        tuning = f"{tuning} --flash-attn auto --no-mmap --mlock --numa distribute".split()
        harmless = "--jinja --metrics --no-warmup --mirostat 0 --typical 1.0 --color".split()
        quiet, noted = self.pulsar(*harmless, *run), self.pulsar(*tuning, *run)
        self.assertEqual({quiet.stdout, noted.stdout}, {self.pulsar(*run).stdout})
        self.assertNotIn("note:", quiet.stderr)
        self.assertEqual(noted.stderr.count("note:"), 1)
        self.assertIn(", ".join(word for word in tuning if word[0] == "-"), noted.stderr)

    def test_all_that_would_change_the_answer_is_refused_at_once(self):
        line = "--lora a --grammar-file b --rope-scaling yarn --mirostat 2 --dry_multiplier 0.8"
        error = self.refused(f"-ngl 99 {line} --hf-token sesame")
        for flag in line.replace("_", "-").split()[::2]:
            self.assertIn(flag, error.splitlines()[0])
        self.assertNotIn("sesame", error)

    def test_hints_lead_to_the_flag_that_was_meant(self):
        self.assertIn("--kv", self.refused("-ctk q8_0 -ctv q4_0"))
        self.assertIn("did you mean --cpu-moe?", self.refused("--cpu-mo"))
        self.assertIn("pulsar serve", self.refused("--port 1"))
        self.assertIn("-ngl needs a value", self.refused("-ngl"))
        self.assertIn("JSON object", self.refused("--chat-template-kwargs {a:1}"))

    def test_only_the_default_limit_is_noted(self):
        run = ["-m", self.file, "-p", "a", "--ignore-eos"]
        self.assertIn("-n allows more", self.pulsar(*run).stderr)
        self.assertNotIn("note:", self.pulsar(*run, "-n", 16).stderr)

    def test_a_terminal_with_no_prompt_gets_the_chat(self):
        keyboard, terminal = pty.openpty()
        self.addCleanup(os.close, keyboard)
        self.addCleanup(os.close, terminal)
        command = [harness.BINARY, "-m", self.file]
        options = {"stdin": terminal, "stderr": subprocess.PIPE, "env": self.environment()}
        self.assertIn(b"missing a prompt", subprocess.run([*command, "-no-cnv"], **options).stderr)
        with subprocess.Popen(command, **options) as chat:
            greeted = any(b"Type a message" in line for line in chat.stderr)
            chat.kill()
        self.assertTrue(greeted)


class ServerDefaults(serving.TestCase):
    def reasoning(self, server, **fields):
        return server.chat(**fields)["choices"][0]["message"].get("reasoning_content")

    def prompt_tokens(self, server, **fields):
        return server.chat(max_tokens=1, **fields)["usage"]["prompt_tokens"]

    def test_a_length_holds_unless_the_request_has_its_own(self):
        server = self.serve("-n", 2, "-a", "mine", "-np", 2, "-c", 512, "--jinja", "-ngl", 99)
        reply = server.chat()
        self.assertEqual((reply["model"], reply["usage"]["completion_tokens"]), ("mine", 2))
        self.assertEqual(server.chat(max_tokens=3)["usage"]["completion_tokens"], 3)
        self.assertEqual(server.json("/stats")["parallel"], 2)

    def test_a_request_can_undo_every_way_of_switching_reasoning_off(self):
        plain = self.serve(script=THINKS)
        on, off = self.prompt_tokens(plain), self.prompt_tokens(plain, reasoning_effort="none")
        self.assertNotEqual(on, off)
        plain.stop()
        for flags in [
            ("--reasoning", "off"),
            ("--reasoning-budget", 0),
            ("--chat-template-kwargs", '{"enable_thinking": false}'),
        ]:
            server = self.serve(*flags, script=THINKS)
            self.assertEqual(self.prompt_tokens(server), off, flags)
            self.assertEqual(self.reasoning(server, reasoning_effort="high"), "Hm. So.", flags)
            asked = {"chat_template_kwargs": {"enable_thinking": True}}
            self.assertEqual(self.reasoning(server, **asked), "Hm. So.", flags)
            self.assertEqual(self.reasoning(server, enable_thinking=True), "Hm. So.", flags)
            server.stop()

    def test_a_switch_and_a_budget_reach_every_api(self):
        server = self.serve("--reasoning", "on", "--reasoning-budget", 1, script=THINKS)
        self.assertEqual(self.reasoning(server, max_tokens=8), "Hm.")
        self.assertEqual(self.reasoning(server, thinking_budget_tokens=9), "Hm. So.")
        reply = server.json("/v1/messages", {"messages": HELLO, "max_tokens": 8})
        self.assertEqual(reply["content"][0]["thinking"], "Hm.")

    def test_a_key_is_concealed_under_either_spelling(self):
        server = self.serve("--api_key", "sesame")
        self.assertNotIn(b"sesame", Path(f"/proc/{server.process.pid}/cmdline").read_bytes())
        server.fetch("/v1/models", status=401)
