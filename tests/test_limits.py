"""Input past a limit is refused in little memory, and large input below it is served."""

import struct

import harness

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
