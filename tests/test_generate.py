"""One-shot generation: prompts, sampling, stopping, output and saved states."""

import json
import os
import subprocess

import numpy as np

import harness
from conformance.vocabulary import tokenizer_metadata

PROMPT = [5, 90, 17, 260, 33]
IDS = harness.token_list(PROMPT)
TEXT = "the rain in\nspain é"


class Generating(harness.TestCase):
    def setUp(self):
        self.path = self.model("qwen3moe")

    def generate(self, *arguments, **options):
        return self.json("-m", self.path, "--no-warm", *arguments, **options)


@harness.on_each_backend
class Picking(Generating):
    def test_greedy_tokens_are_the_largest_logits(self):
        tokens = self.generate("--tokens", IDS, "--ignore-eos")["tokens"]
        self.assertEqual(len(tokens), 16)
        logits = self.logits(self.path, PROMPT + tokens, "--batch", 1)
        self.assertEqual(tokens, logits.argmax(1)[len(PROMPT) - 1 : -1].tolist())

    def test_a_seed_repeats_a_sample_and_top_k_bounds_it(self):
        warm = ["--tokens", IDS, "--ignore-eos", "-n", 64, "--temp", 3, "--top-k", 3]
        first, again, other = (self.generate(*warm, "--seed", s)["tokens"] for s in (1, 1, 2))
        self.assertEqual(first, again)
        self.assertNotEqual(first, other)
        logits = self.logits(self.path, PROMPT + first, "--batch", 1)[len(PROMPT) - 1 : -1]
        ranks = {int((row > row[token]).sum()) for row, token in zip(logits, first, strict=True)}
        self.assertEqual(ranks, {0, 1, 2})

    def test_the_three_ways_of_showing_logits_agree(self):
        logits, dump = self.logits(self.path, PROMPT), self.scratch / "next.json"
        run = ["-m", self.path, "--tokens", IDS]
        self.assertEqual(self.pulsar(*run, "--dump-logits", dump).stdout, "")
        np.testing.assert_array_equal(np.float32(json.loads(dump.read_text())), logits[-1])
        lines = map(json.loads, self.pulsar(*run, "--teacher-force").stdout.splitlines())
        for position, (line, row) in enumerate(zip(lines, logits, strict=True)):
            self.assertEqual((line["pos"], line["after"]), (position, PROMPT[position]))
            top = [[i, row[i]] for i in np.argsort(-row, kind="stable")[:5]]
            np.testing.assert_array_equal(np.float32(line["top"]), top)


@harness.on_hardware
class Resuming(Generating):
    def test_a_saved_state_spares_the_prompt_and_changes_nothing(self):
        saving = ["--batch", 1, "--ignore-eos", "--state-dir", self.scratch / "states"]
        first = self.generate("--tokens", harness.token_list(range(40)), *saving)
        longer = ["--tokens", harness.token_list([*range(40), *first["tokens"], 1, 2])]
        resumed, fresh = self.generate(*longer, *saving), self.generate(*longer, *saving[:3])
        self.assertEqual((resumed["reused_tokens"], fresh["reused_tokens"]), (55, 0))
        self.assertEqual(resumed["tokens"], fresh["tokens"])
        self.assertEqual(self.generate(*longer, *saving, "--kv", "f32")["reused_tokens"], 0)
        os.utime(self.path, (0, 0))
        self.assertEqual(self.generate(*longer, *saving)["reused_tokens"], 0)


class Prompts(Generating):
    def test_a_file_gives_the_same_tokens_however_it_was_saved(self):
        want = self.generate("-p", TEXT, "-n", 0)["prompt_tokens"]
        file = self.scratch / os.fsdecode(b"odd \xff name.txt")
        for encoding in ["utf-8", "utf-8-sig", "utf-16"]:
            for text in [TEXT, TEXT.replace("\n", "\r\n")]:
                file.write_bytes(text.encode(encoding))
                self.assertEqual(self.generate("-f", file, "-n", 0)["prompt_tokens"], want)
        self.assertEqual(self.generate("-f", "-", "-n", 0, stdin=TEXT)["prompt_tokens"], want)

    def test_what_is_not_text_names_the_cure(self):
        for unreadable in [TEXT.encode("utf-16-le"), b"caf\xe9\n"]:
            for source in [["-f", "-"], ["--chat"]]:
                self.assertIn("iconv", self.refusal("-m", self.path, *source, stdin=unreadable))

    def test_bos_is_added_on_request(self):
        for prompt in [["-p", "a"], ["--tokens", "[97]"]]:
            self.assertEqual(self.generate(*prompt, "-n0")["prompt_tokens"], [97])
            self.assertEqual(self.generate(*prompt, "--bos", "-n=0")["prompt_tokens"], [317, 97])

    def test_the_context_grows_to_what_the_prompt_needs(self):
        self.assertEqual(self.generate("-p", "a", "-n", 1)["context"], 2048)
        self.path = self.altered("llama", layers=1, heads=2)
        self.assertEqual(self.generate("-p", "1" * 2100, "-n", 2)["context"], 2102)


class Stopping(Generating):
    def test_a_stop_string_cuts_the_text_wherever_it_falls(self):
        run = ["--tokens", IDS, "-n", 40, "--ignore-eos", "--temp", 2, "--seed", 3]
        text = self.generate(*run)["text"]
        stops = [text[at : at + 3] for at in range(4, 30, 5)]
        for stop in (stop for stop in stops if "\0" not in stop):
            result = self.generate(*run, "--stop", "no such text", "--stop", stop)
            self.assertEqual(result["text"], text[: text.index(stop)])
            self.assertEqual(result["finish"], "stop_string")

    def test_an_end_token_ends_the_reply_and_is_not_shown(self):
        whole = self.generate("--tokens", IDS, "--ignore-eos")["tokens"]
        key = "tokenizer.ggml.eot_token_id"
        self.path = self.altered("qwen3moe", lambda w: w.metadata.update({key: whole[0]}))
        result = self.generate("--tokens", IDS)
        self.assertEqual(
            [result[k] for k in ("tokens", "text", "finish")], [whole[:1], "", "end_token"]
        )

    def test_a_full_context_ends_the_reply_with_a_note(self):
        run = ["--tokens", IDS, "--ctx", 8, "--ignore-eos"]
        result = self.generate(*run)
        self.assertEqual((len(result["tokens"]), result["finish"]), (4, "context_full"))
        self.assertIn("--ctx", self.pulsar("-m", self.path, *run).stderr)

    def test_an_id_without_a_token_is_never_generated(self):
        self.path = self.altered("qwen3moe", lambda w: w.metadata.update(tokenizer_metadata(262)))
        result = self.generate("--tokens", IDS, "-n", 200, "--ignore-eos", "--temp", 50)
        self.assertLess(max(result["tokens"]), 262)


class Output(Generating):
    def test_text_goes_to_stdout_in_whole_characters_and_statistics_to_stderr(self):
        run = ["--tokens", IDS, "-n", 200, "--ignore-eos", "--temp", 9, "--seed", 1]
        done = self.pulsar("-m", self.path, *run, "--cache-gb", 0)
        self.assertEqual(done.stdout, self.generate(*run)["text"] + "\n")
        closing = r"prompt 5 tokens.* generated 200 tokens, [\d.]+ tok/s.*% RAM.*% disk.* GB/s\n$"
        self.assertRegex(done.stderr, closing)

    def test_a_model_with_no_tokenizer_runs_on_ids(self):
        tokens = self.generate("--tokens", IDS, "--ignore-eos")["tokens"]
        path = self.altered("qwen3moe", lambda w: w.metadata.pop("tokenizer.ggml.model"))
        done = self.pulsar("-m", path, "--tokens", IDS)
        self.assertEqual(done.stdout, harness.token_list(tokens) + "\n")
        self.assertIn("--tokens", self.refusal("-m", path, "-p", "text"))

    def test_a_closed_pipe_ends_the_run_quietly(self):
        reader, writer = os.pipe()
        os.close(reader)
        self.addCleanup(os.close, writer)
        command = [harness.BINARY, "-m", self.path, "--tokens", IDS, "-n", "2000", "--ignore-eos"]
        done = subprocess.run(
            command, stdout=writer, stderr=subprocess.PIPE, env=self.environment()
        )
        self.assertEqual(done.returncode, 0)
        self.assertNotIn(b"error", done.stderr)

    def test_the_profile_has_time_by_stage_and_bytes_by_tier(self):
        done = self.pulsar("-m", self.path, "--tokens", IDS, env={"PULSAR_PROFILE": 1})
        self.assertRegex(done.stderr, r"(?s)µs/token.*attention.*lookups.*disk")
