"""Kernels that are right on tiny models can break at real widths, so each published shape runs on
the GPU and is compared with the CPU back end. It writes gigabytes: set PULSAR_TEST_SHAPES."""

import os
import re

import numpy as np

import harness

# Enough for every kind of layer.
LAYERS = 4
TOKENS = range(1000, 38_000, 500)
# A step of prefill and a short one, then single steps of decode.
RUNS = [(TOKENS, 65), (TOKENS[:12], 1)]
# The back ends round activations differently.
LIMIT = 0.05


@harness.on_backends("gpu")
class FullWidth(harness.TestCase):
    def shapes(self):
        wanted = os.environ.get("PULSAR_TEST_SHAPES") or self.skipTest(
            "PULSAR_TEST_SHAPES is unset"
        )
        listed = [line.split()[0] for line in self.pulsar("synth", "--list").stdout.splitlines()]
        return listed if wanted == "all" else wanted.split(",")

    def write(self, shape, path):
        """Every expert is picked: rounding can flip a choice, and that would change a whole row."""
        synth = ["synth", shape, "--layers", LAYERS, "-o", path]
        self.pulsar(*synth, "--sparse")
        picks = re.search(r"expert_used_count = ([1-9]\d*)", self.pulsar("inspect", path).stdout)
        path.unlink()
        self.pulsar(*synth, *(["--experts", picks[1]] if picks else []))

    def errors(self, model, tokens, batch):
        """Each row's distance from the CPU's, relative to its size."""
        arguments = [model, tokens, "--batch", batch, "--no-warm"]
        got, want = self.logits(*arguments), self.logits(*arguments, env={"PULSAR_GPU": "off"})
        return np.linalg.norm(got - want, axis=1) / np.linalg.norm(want, axis=1)

    def test_the_first_layers_of_each_shape_match_the_cpu(self):
        model, failures = self.scratch / "model.gguf", []
        for shape in self.shapes():
            self.write(shape, model)
            for tokens, batch in RUNS:
                errors = self.errors(model, tokens, batch)
                typical, worst = np.median(errors), errors.max()
                line = f"{shape} in steps of {batch}: median {typical:.1e}, worst {worst:.1e}"
                print(line)
                if not worst < LIMIT:
                    failures.append(line)
            model.unlink()
        self.assertEqual(failures, [])
