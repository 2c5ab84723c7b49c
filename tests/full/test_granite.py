"""A real model gives transformers' answers while it streams from disk. See ../real/README.md."""

import subprocess
import sys

import harness

STREAMING = {"PULSAR_CACHE_GB": 0.5, "PULSAR_DEV_CACHE_GB": 0.25, "PULSAR_NO_WARM": 1}
REAL = harness.TESTS / "real"


@harness.on_hardware
class Granite(harness.TestCase):
    def agrees_with_transformers(self, env):
        command = [sys.executable, REAL / "check.py", harness.BINARY, harness.GRANITE_Q8_0]
        done = subprocess.run(command, env=self.environment(env), capture_output=True, text=True)
        self.assertEqual(done.returncode, 0, done.stdout[-100:] + done.stderr)

    def test_prefill_agrees_with_transformers(self):
        self.agrees_with_transformers(STREAMING)

    def test_decode_agrees_with_transformers(self):
        self.agrees_with_transformers(STREAMING | {"PULSAR_BATCH": 1})

    def test_it_knows_a_capital_with_most_of_its_experts_on_disk(self):
        prompt = ["-p", "The capital of France is", "-n", 24]
        result = self.json("-m", harness.GRANITE_Q8_0, *prompt, env=STREAMING)
        self.assertIn("Paris", result["text"])
        self.assertGreater(result["usage"]["disk_reads"], 0)
        self.assertGreater(result["usage"]["host_evictions"], 0)
