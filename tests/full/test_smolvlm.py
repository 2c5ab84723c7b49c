"""A trained model reads a word in each kind of file, and gives transformers' answers."""

import json
import os
import tempfile
from pathlib import Path

import harness
import numpy as np
import pictures
from PIL import Image
from pillow_pictures import saved, word

FOLDER = Path(os.environ.get("PULSAR_TEST_SMOLVLM") or harness.USER_CACHE / "SmolVLM-256M-Instruct")
_PUBLISHED = harness.USER_CACHE / "SmolVLM-256M-Instruct-GGUF/SmolVLM-256M-Instruct-f16.gguf"
THEIRS = Path(os.environ.get("PULSAR_TEST_SMOLVLM_GGUF") or _PUBLISHED)
REFERENCE = harness.TESTS / "real" / "smolvlm.json"
QUESTION = "What word is written in the picture?"
LIMIT = 0.1  # On logits of up to 18. See real/README.md.


@harness.on_hardware
@harness.for_each(["pulsar_quant", "llama_cpp"])
class SmolVlm(harness.TestCase):
    @classmethod
    def setUpClass(cls):
        folder = tempfile.TemporaryDirectory(prefix="pulsar-test-")
        cls.addClassCleanup(folder.cleanup)
        cls.converted = Path(folder.name) / "smolvlm"  # Its encoder must be found without .gguf.

    def made_by(self, converter):
        if converter == "llama_cpp":
            if not THEIRS.exists():
                self.skipTest(f"no {THEIRS}")
            return THEIRS
        if not self.converted.exists():
            self.pulsar("quant", "-i", FOLDER, "-o", self.converted, "--default", "f16")
        return self.converted

    def look(self, converter, file, *arguments):
        (image := self.scratch / "picture").write_bytes(file)
        return self.json("-m", self.made_by(converter), "--image", image, *arguments)

    def check_it_reads_a_word_in_each_kind_of_file(self, converter):
        turned = word("MARBLE").transpose(Image.Transpose.ROTATE_90)
        for text, file in [
            ("PULSAR", saved(word("PULSAR"))),
            ("GARDEN", saved(word("GARDEN").quantize(8))),
            ("WINTER", saved(word("WINTER"), "JPEG", progressive=True)),
            ("MARBLE", saved(turned, "JPEG", orientation=6)),
        ]:
            reply = self.look(
                converter, file, "-p", QUESTION, "-n", 16, "--temp", 0, "--image-tokens", 64
            )
            self.assertIn(text, reply["text"].upper())

    def check_its_prompt_and_its_logits_agree_with_transformers(self, converter):
        want, dump = json.loads(REFERENCE.read_text()), self.scratch / "logits.json"
        file = pictures.png(pictures.scene(*want["size"]))
        chat = self.look(converter, file, "-p", want["question"], "-n", 0)
        self.assertEqual(chat["prompt_tokens"], want["tokens"])
        self.look(converter, file, "-p", want["prompt"], "--dump-logits", dump)
        got = np.array(json.loads(dump.read_text()))[want["ids"]]
        self.assertLess(np.abs(got - want["logits"]).max(), LIMIT)
