"""`pulsar perplexity` agrees with sums over the logits, and its saved runs stay readable."""

import numpy as np

import harness
import serving

LENGTH, CHUNKS = 16, 4
TEXT = "It was a bright cold day in the valley,\nand nobody had thought to bring the goats in. " * 3


class Case(harness.TestCase):
    def setUp(self):
        self.text, self.saved = self.scratch / "text.txt", self.scratch / "saved.run"
        self.text.write_text(TEXT)
        self.chunking = ["-f", self.text, "--ctx", LENGTH, "--chunks", CHUNKS]

    def scored(self, model, *arguments):
        """Log-probabilities by teacher forcing, and the tokens that they predict."""
        tokens = self.json("tokenize", "-m", model, "-p", TEXT)["tokens"]
        bos = self.json("tokenize", "-m", model, "-p", "")["tokens"]
        chunks = np.reshape(tokens[: CHUNKS * LENGTH], (CHUNKS, LENGTH))
        chunks[:, : len(bos)] = bos
        rows = [self.logits(model, chunk, *arguments)[LENGTH // 2 : -1] for chunk in chunks]
        logits, following = np.concatenate(rows).astype(float), chunks[:, LENGTH // 2 + 1 :]
        return logits - np.logaddexp.reduce(logits, axis=1, keepdims=True), following.ravel()


@harness.on_each_backend
@harness.for_each(["qwen35moe", "gemma4"])
class Figures(Case):
    def check_they_are_those_of_the_logits(self, name):
        model, exact, rough = self.model(name), ["--batch", 16], ["--batch", 16, "--kv", "q4_0"]
        (good, tokens), (worse, _) = self.scored(model, *exact), self.scored(model, *rough)
        losses = -good[range(len(tokens)), tokens]
        output = self.pulsar(
            "perplexity", model, *self.chunking, *exact, "--save", self.saved
        ).stdout
        word, value, sign, error = output.splitlines()[-1].split()
        self.assertEqual((word, sign), ("perplexity", "±"))
        want = np.exp(losses.mean()) * np.array([1, losses.std(ddof=1) / len(losses) ** 0.5])
        np.testing.assert_allclose([float(value), float(error)], want, rtol=1e-4)

        got = self.json("perplexity", model, *rough, "--against", self.saved)
        divergence = (np.exp(good) * np.nan_to_num(good - worse)).sum(axis=1).mean()
        self.assertGreater(divergence, 1e-4)
        np.testing.assert_allclose(got["kl_divergence"], divergence, rtol=0.01)
        self.assertEqual(got["same_top_token"], np.mean(good.argmax(1) == worse.argmax(1)))
        np.testing.assert_allclose(got["base_perplexity"], want[0], rtol=1e-4)


class Runs(Case):
    def test_chunks_share_a_sweep_of_the_disk_and_keep_their_scores(self):
        run = ["perplexity", self.model("qwen3moe"), *self.chunking, "--cache-gb", 0, "--no-warm"]
        apart = self.json(*run, "--batch", LENGTH, "--save", self.saved)
        together = self.json(*run, "--kl-divergence-base", self.saved, "--kl-divergence")
        self.assertLess(together["usage"]["disk_reads"], apart["usage"]["disk_reads"] / 2)
        self.assertAlmostEqual(together["perplexity"] / apart["perplexity"], 1, places=9)
        self.assertLess(together["kl_divergence"], 1e-6)
        self.assertEqual(together["same_top_token"], 1)

    def test_a_run_of_version_1_is_still_read(self):
        saved = harness.TESTS / "perplexity/version-1.run"
        got = self.json("perplexity", self.model("qwen3moe"), "--against", saved)
        self.assertEqual((got["scored_tokens"], got["same_top_token"]), (6, 1))
        self.assertLess(got["kl_divergence"], 1e-4)

    def test_a_text_saved_on_windows_scores_the_same(self):
        run = ["perplexity", self.model("qwen3moe"), *self.chunking]
        clean = self.pulsar(*run).stdout
        for encoding in "utf-8-sig", "utf-16":
            self.text.write_text(TEXT, encoding, newline="\r\n")
            self.assertEqual(self.pulsar(*run).stdout, clean)

    def test_what_cannot_be_scored_or_compared_is_named(self):
        run = ["perplexity", self.model("qwen3moe")]
        self.assertIn("longer text", self.refusal(*run, "-f", self.text, "--ctx", 999))
        self.refusal(*run, *self.chunking, "--save", self.text)
        self.assertEqual(self.text.read_text(), TEXT)
        self.pulsar(*run, *self.chunking, "--save", self.saved)
        whole, against = self.saved.read_bytes(), ["--against", self.saved]
        self.assertIn("another text or --ctx", self.refusal(*run, *against, "--ctx", 8))
        self.assertIn("another text", self.refusal(*run, *against, "-f", "-", stdin=TEXT[5:]))
        other = serving.scripted_model(self.scratch / "other.gguf", ["more"])
        self.assertIn("another vocabulary", self.refusal("perplexity", other, *against))
        for damaged, message in [
            (b"_logits_" + whole[8:], "not a run that Pulsar saved"),
            (whole[:8] + b"\2" + whole[9:], "version 2"),
            (whole[:-1], "cut short"),
            (whole[:-64] + bytes(64), "damaged"),
        ]:
            self.saved.write_bytes(damaged)
            self.assertIn(message, self.refusal(*run, *against))
