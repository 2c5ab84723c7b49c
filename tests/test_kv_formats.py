"""Every format of the KV cache, from the setting to the logits."""

import numpy as np

import harness

TOKENS = range(3, 27)
# Bytes for 32 numbers, and bounds on the logits' relative error. The lower bound shows that the
# format was used at all.
FORMATS = {
    "fp16": (64, 1e-5, 3e-3),
    "fp8": (34, 0.01, 0.08),
    "int8": (34, 3e-3, 0.02),
    "q8_0": (34, 3e-3, 0.02),
    "q4_0": (18, 0.08, 0.3),
}


@harness.on_each_backend
class Logits(harness.TestCase):
    def test_each_format_costs_what_its_precision_suggests(self):
        model = self.altered("llama-f32", layers=1)
        exact = self.logits(model, TOKENS, env={"PULSAR_KV": "f32"})
        for name, (_, least, most) in FORMATS.items():
            # A step of prefill, then one of decode that reads its rows.
            got = self.logits(model, TOKENS, "--batch", 20, env={"PULSAR_KV": name})
            errors = np.linalg.norm(got - exact, axis=1) / np.linalg.norm(exact, axis=1)
            self.assertTrue(least < errors.mean() and errors.max() < most, f"{name}: {errors}")


class Sizes(harness.TestCase):
    def test_each_format_takes_its_documented_share_of_f32(self):
        plan = ["plan", "-m", self.model("qwen3moe"), "--kv"]
        whole = self.json(*plan, "f32")["memory"]["kv_cache_bytes"]
        for name, (size, _, _) in FORMATS.items():
            self.assertEqual(self.json(*plan, name)["memory"]["kv_cache_bytes"], whole * size / 128)
