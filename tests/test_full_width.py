"""Kernels that are right on tiny models can break at real widths, so each published shape runs on
the GPU and is compared with the CPU back end. It writes gigabytes: set PULSAR_TEST_SHAPES."""

import os

import numpy as np

import harness

# Enough for every kind of layer, and for the most experts that any shape picks.
LAYERS, EXPERTS = 4, 32
TOKENS = range(1000, 38_000, 500)
# A step of prefill and a short one, then single steps of decode.
RUNS = [(TOKENS, 65), (TOKENS[:12], 1)]
# The back ends round activations differently, which now and then flips a router's pick. That
# changes one row a good deal, so the close limit is on the median row.
TYPICAL_ERROR, WORST_ERROR = 0.05, 0.6


@harness.on_backends("gpu")
class FullWidth(harness.TestCase):
    def shapes(self):
        wanted = os.environ.get("PULSAR_TEST_SHAPES") or self.skipTest(
            "PULSAR_TEST_SHAPES is unset"
        )
        listed = [line.split()[0] for line in self.pulsar("synth", "--list").stdout.splitlines()]
        return listed if wanted == "all" else wanted.split(",")

    def write(self, shape, path):
        synth = ["synth", shape, "--layers", LAYERS]
        routed = "_exps" in self.pulsar(*synth, "--dry-run").stdout
        self.pulsar(*synth, *(["--experts", EXPERTS] if routed else []), "-o", path)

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
                if not (typical < TYPICAL_ERROR and worst < WORST_ERROR):
                    failures.append(line)
            model.unlink()
        self.assertEqual(failures, [])
