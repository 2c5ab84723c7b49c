"""Input past a limit is refused in little memory, and large input below it is served."""

import struct

import harness
import serving

VOCABULARIES = harness.TESTS / "tokenizer"


def gguf(*, tensors=0, keys=1, value=b""):
    return b"GGUF" + struct.pack("<IQQQ", 3, tensors, keys, 1) + b"k" + value


class Past(harness.TestCase):
    def refused(self, contents, *command):
        """The file goes on for a gigabyte of zeros, in case the reader believes its claims."""
        path = self.scratch / "input"
        with open(path, "wb") as file:
            file.write(contents)
            file.truncate(1 << 30)
        self.assertRegex(self.frugally(*command, path, status=1), "error: .*limit")

    def test_a_header_that_claims_too_much(self):
        array, text = 9, 8
        for header in [
            gguf(tensors=1 << 40),
            gguf(keys=1 << 40),
            gguf(value=struct.pack("<IQ", text, 1 << 29)),
            gguf(value=struct.pack("<IQ", text, 70 << 20) + b"\xff"),
            gguf(value=struct.pack("<IIQ", array, text, 1 << 26)),
        ]:
            self.refused(header, "inspect")

    def test_a_prompt_or_a_hotlist_that_is_too_large(self):
        model = self.model("qwen3moe")
        self.refused(b"a", "-m", model, "-f")
        self.refused(b"pulsar-census 1", "-m", model, "-p", "a", "--hotlist")

    def test_a_prompt_far_beyond_the_context(self):
        path, model = self.scratch / "prompt", self.scratch / "model.gguf"
        serving.scripted_model(model, ["a"])
        for unit, chat in [(b"ab", []), (b"a\r\n", ["--chat"])]:
            path.write_bytes(unit * (60_000_000 // len(unit)))
            said = self.frugally("-m", model, *chat, "--ctx", 2048, "-f", path, status=1)
            self.assertRegex(said, r"has about \d+ tokens.*\n  shorten it\n")

    def test_json_of_too_many_values(self):
        path = self.scratch / "schema.json"
        path.write_text("[" + '{"a":[0]},' * 3_000_000 + "0]")
        run = ["-m", self.model("llama"), "-p", "a", "--json-schema", path]
        self.assertIn("more than 8000000 values", self.frugally(*run, status=1))


class Below(harness.TestCase):
    """At these sizes a quadratic cost would look like a hang."""

    def test_a_megabyte_without_a_space(self):
        for name, unit in [
            ("llama-bpe", "ab"),
            ("gpt-4o", "aB"),
            ("gemma4", "the"),
            ("qwen2", "\n"),
        ]:
            text = unit * (2**20 // len(unit))
            run = ["tokenize", "-m", VOCABULARIES / f"{name}.gguf", "-f", "-"]
            self.assertGreater(self.pulsar(*run, stdin=text).stdout.count(","), 1000)
