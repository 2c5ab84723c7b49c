"""Benchmark models load, and pick their experts as a trained model does."""

import filecmp

import numpy as np

import harness


class Synth(harness.TestCase):
    def small(self, name, *arguments):
        path = self.scratch / name
        narrow = ["--layers", 1, "--default", "iq1_s", "--map", "_exps.=iq1_s"]
        self.pulsar("synth", "a3b", "-o", path, *narrow, *arguments)
        return path

    def test_the_benchmark_models_have_their_published_sizes(self):
        for shape, gigabytes in (("a3b", 18.0), ("hy3", 25.2)):
            last = self.pulsar("synth", shape, "--dry-run").stdout.rpartition("(")[2]
            self.assertAlmostEqual(int(last.split()[0]) / 1e9, gigabytes, 1)

    def test_the_seed_alone_decides_the_file(self):
        first = self.small("first.gguf", "--experts", 8, "-t", 1)
        self.assertTrue(filecmp.cmp(first, self.small("same.gguf", "--experts", 8, "-t", 3), False))
        self.assertFalse(
            filecmp.cmp(first, self.small("other.gguf", "--experts", 8, "--seed", 1), False)
        )

    def test_logits_have_the_usual_size_and_a_few_experts_take_most_picks(self):
        path = self.small("model.gguf")
        self.assertAlmostEqual(self.logits(path, [5, 900, 70_000]).std(), 1, delta=0.1)
        tensors = {tensor["name"]: tensor for tensor in self.json("inspect", path)["tensors"]}
        router = np.fromfile(
            path, "<f4", 128 * 2048, offset=tensors["blk.0.ffn_gate_inp.weight"]["offset"]
        )
        scores = np.random.default_rng(0).normal(size=(1000, 2048)) @ router.reshape(128, -1).T
        picks = np.bincount(np.argsort(-scores)[:, :8].ravel(), minlength=128)
        shares = np.sort(picks)[::-1].cumsum() / picks.sum()
        self.assertAlmostEqual(shares[4], 0.30, delta=0.06)
        self.assertAlmostEqual(shares[27], 0.68, delta=0.06)
