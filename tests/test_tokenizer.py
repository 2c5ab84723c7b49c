"""Each pre-tokenizer gives the reference ids. See tokenizer/README.md."""

import json

import harness

CASES = harness.TESTS / "tokenizer"


@harness.for_each(sorted(path.stem for path in CASES.glob("*.jsonl")))
class Tokenizer(harness.TestCase):
    def check_texts_give_the_reference_ids(self, name):
        text = self.scratch / "text.txt"
        for case in map(json.loads, (CASES / f"{name}.jsonl").read_bytes().splitlines()):
            with self.subTest(case["name"]):
                text.write_bytes(case["text"].encode())
                done = self.pulsar("tokenize", "-m", CASES / f"{name}.gguf", "-f", text, "--no-bos")
                self.assertEqual(done.stdout, harness.token_list(case["ids"]) + "\n", case["text"])
