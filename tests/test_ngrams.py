"""An n-gram table stays in its file: the right rows are read, however a sequence is cut."""

import os
import shutil

import numpy as np

import harness
from conformance.formats import F16, F32, Q8_0
from edits import remove, stored, values

TABLE = "per_layer_token_embd.weight"
END = 7
TOKENS = [5, 9, END, 11, 12, END, END, 13, 9, 5, 9, END, 11, *range(40, 67)]
SMALL = {"layers": 2, "attention_interval": 9, "nextn": False, "width": 64, "key_heads": 1}
SMALL |= {"value_heads": 1, "expert_width": 32, "shared_width": 32, "rank": 32}
LARGE_BYTES = 280_000 * 256


def prompt(length):
    return ["--tokens", harness.token_list((7 * i + i // 311 * i) % 311 for i in range(length))]


def named_rows(w, tokens):
    """A token's n-grams reach back to the last end of a text before it."""
    factors, firsts, counts = (
        [*map(int, w.metadata[f"qwen4exp.ple.{key}"])]
        for key in ("layer_multipliers", "head_offsets", "head_vocab_sizes")
    )
    earlier = [END, END]
    for token in tokens:
        pair = token * factors[0] ^ earlier[0] * factors[1]
        hashes = [pair] * 2 + [pair ^ earlier[1] * factors[2]] * 2
        yield from (at + h % n for h, at, n in zip(hashes, firsts, counts, strict=True))
        earlier = [token, END if token == END else earlier[0]]


class Ngrams(harness.TestCase):
    def small(self, change=lambda _: None, **recipe):
        return self.altered("qwen4exp", change, **SMALL | recipe)

    def large(self):
        """With a table that is more than its cache holds."""

        def enlarge(w):
            rows = np.resize(values(w.tensors[TABLE]), (LARGE_BYTES // 256, 64))
            w.add(TABLE, stored(rows, F32))
            w.describe({"ple.head_offsets": [0, 70_000, 140_000, 210_000]})
            w.describe({"ple.head_vocab_sizes": [69_991, 69_997, 69_959, 69_941]})

        return self.small(enlarge)

    def last_logits(self, model, length, *arguments):
        dump = self.scratch / "logits"
        self.pulsar("-m", model, *prompt(length), "-n", 1, "--dump-logits", dump, *arguments)
        return dump.read_bytes()


@harness.on_each_backend
class Rows(Ngrams):
    def test_only_the_rows_that_the_tokens_name_are_used_wherever_a_step_starts(self):
        def spoil_the_others(w):
            table, kept = values(w.tensors[TABLE]), [*named_rows(w, TOKENS)]
            spoilt = np.full_like(table, np.nan)
            spoilt[kept] = table[kept]
            w.add(TABLE, stored(spoilt, F16))

        sound, spoilt = self.small(), self.small(spoil_the_others)
        for batch, other in (1, 3), (17, 40):
            got = self.logits(spoilt, TOKENS[:34], "--batch", batch)
            np.testing.assert_array_equal(got, self.logits(sound, TOKENS[:34], "--batch", other))

    def test_zeros_that_a_download_left_in_the_table_are_an_error(self):
        model = self.small()
        (table,) = (t for t in self.json("inspect", model)["tensors"] if t["name"] == TABLE)
        with model.open("r+b") as file:
            os.pwrite(file.fileno(), bytes(300_000), table["offset"] + 1000 * 128 + 50)
        said = self.refusal("-m", model, "--tokens", harness.token_list(TOKENS))
        self.assertIn(f"tensor {TABLE} is damaged", said)


@harness.on_backends("gpu")
class Ramp(Ngrams):
    def test_a_prompts_short_first_chunks_change_no_bit(self):
        model = self.large()
        got, want = (self.last_logits(model, 4500, "--batch", batch) for batch in (4096, 500))
        self.assertEqual(got, want)


class Reading(Ngrams):
    def test_every_way_to_read_gives_the_same_bits(self):
        """The prompt is read ahead, and its rows of 68 bytes straddle sectors."""
        model = self.small(lambda w: w.matrix(TABLE[:-7], 64, 4096, gain=8, stored=Q8_0))
        want = self.last_logits(model, 700, "--batch", 1024)
        for io in "uring", "pread", "buffered":
            self.assertEqual(self.last_logits(model, 700, "--batch", 200, "--io", io), want, io)

    def test_a_scale_beside_the_table_multiplies_its_rows(self):
        def scaled(w):
            w.exact("per_layer_token_embd.scale", np.array([2.0], np.float32))

        def doubled(w):
            w.add(TABLE, stored(2 * values(w.tensors[TABLE]), F16))

        got, want = (self.logits(self.small(change), TOKENS) for change in (scaled, doubled))
        np.testing.assert_array_equal(got, want)

    def test_a_mirror_shares_the_reads(self):
        model, copy = self.large(), self.scratch / "copy.gguf"
        shutil.copyfile(model, copy)
        want, mirrored = self.last_logits(model, 300), ["--mirror", copy]
        # Reads go by measured rates, so only a drive that is far the faster is sure to get some.
        for faster, rates in enumerate(["10000:1", "1:10000"]):
            run = ["-m", model, *prompt(300), "-n", 1, *mirrored, "--disk-faults", f"rate={rates}"]
            read_bytes = self.json(*run)["drives"][faster]["read_bytes"]
            self.assertGreater(read_bytes, model.stat().st_size - LARGE_BYTES)
        self.assertEqual(self.last_logits(model, 300, *mirrored), want)

    def test_a_table_that_does_not_suit_its_keys_is_refused(self):
        def keys(entries):
            return lambda w: w.describe(entries)

        for change, said in [
            (lambda w: remove(w, "per_layer_token_embd"), f"lacks the tensor {TABLE}"),
            (keys({"ple.head_offsets": [0, 1009, 2022, 4000]}), "1021 rows from row 4000"),
            (keys({"ple.head_vocab_sizes": [1009, 0, 1019, 1021]}), "0 rows from row 1009"),
            (keys({"ple.layer_multipliers": [3, 5]}), "ple.layer_multipliers must list 3"),
            (keys({"ple.layers": [2]}), "ple.layers must list layers"),
            (keys({"ple.ngram_size": 1}), "ple.ngram_size is 1"),
            (keys({"hyper_connection.count": 2}), "has 2 streams"),
        ]:
            self.assertIn(said, self.refusal("plan", "-m", self.small(change)))

    def test_the_plan_of_a_prefill_counts_the_reads_of_a_table_that_its_cache_cannot_hold(self):
        def prefill(*changes):
            path = self.scratch / "m.gguf"
            self.pulsar("synth", "v4.1", "--sparse", "--experts", 16, *changes, "-o", path)
            return self.json("plan", path, "--vram", 80, "--ram", 64)["prefill_tokens_per_s"]

        reads_s, added_s = 48 / 200_000, 1 / prefill() - 1 / prefill("--buckets", 2000)
        self.assertTrue(0.25 * reads_s < added_s <= reads_s, added_s)

    def test_the_published_table_takes_no_more_memory_than_a_short_one(self):
        def total_bytes(*changes):
            path = self.scratch / "m.gguf"
            self.pulsar("synth", "qwen3.8-next", "--sparse", *changes, "-o", path)
            sizes = ["--ram", 64, "--cache-gb", 8, "--ctx", 4096]
            plan = self.json("plan", path, *sizes)
            return plan["ngram_table_bytes"], plan["memory"]["total_bytes"]

        whole, short = total_bytes("--map", "per_layer=bf16"), total_bytes("--buckets", 100_000)
        self.assertAlmostEqual(whole[0], 2 * 51.2e9, delta=0.1e9)
        self.assertLess(abs(whole[1] - short[1]), 64e6)
