"""`pulsar pull` shares its cache with Hugging Face's own client, and works on the real hub."""

import os
import subprocess
import sys
from pathlib import Path

import harness
import mock_hub

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NETWORK = ("hf_endpoint", "hf_hub_d", "hf_hub_etag", "ssl_", "curl_", "https_proxy", "no_proxy")


def hf(case, *arguments):
    command = [sys.executable, "-m", "huggingface_hub.cli.hf", *arguments]
    quiet = {
        "HF_HUB_DISABLE_XET": 1,
        "HF_HUB_DISABLE_TELEMETRY": 1,
        "HF_HUB_DISABLE_UPDATE_CHECK": 1,
    }
    done = subprocess.run(command, env=case.environment(quiet), capture_output=True, text=True)
    case.assertEqual(done.returncode, 0, done.stderr)
    return done.stdout + done.stderr


class SharedCache(mock_hub.TestCase):
    def test_neither_fetches_what_the_other_has(self):
        ours = self.publish("Q8_0/m-Q8_0", self.model("split"))
        (theirs,) = self.publish("m-F16", self.model("qwen3moe"))
        self.pulsar("pull", f"{mock_hub.REPOSITORY}:Q8_0")
        self.hub.sent()
        hf(self, "download", mock_hub.REPOSITORY, *ours, theirs)
        self.assertEqual(self.hub.sent(), len(self.hub.files[theirs]))
        self.pulsar("pull", f"{mock_hub.REPOSITORY}:F16")
        self.assertEqual(self.hub.sent(), 0)
        self.assertIn(mock_hub.REPOSITORY, hf(self, "cache", "ls"))


class RealHub(harness.TestCase):
    def environment(self, env=None):
        network = {k: v for k, v in os.environ.items() if k.lower().startswith(NETWORK)}
        return super().environment(network | (env or {}))

    def blobs(self):
        paths = self.scratch.glob("cache/huggingface/hub/models--*/blobs/*")
        return {path.name: (path.stat().st_ino, path.stat().st_mtime_ns) for path in paths}

    def test_from_a_name_to_an_answer(self):
        (row,) = self.json("plan", "-m", SMOL)["quantizations"]
        hf(self, "download", SMOL, "config.json", "tokenizer.json")
        theirs = self.blobs()
        path = Path(self.pulsar("pull", SMOL).stdout.strip())
        self.assertEqual(path.stat().st_size, row["bytes"])
        both = self.blobs()
        self.assertLess(theirs.items(), both.items())
        hf(self, "download", SMOL, "model.safetensors", "tokenizer_config.json")
        self.assertEqual(self.blobs(), both)
        run = ["-hf", SMOL, "-p", "The capital of France is", "-n", 2, "--temp", 0]
        self.assertIn("Paris", self.pulsar(*run, env={"HF_HUB_OFFLINE": 1}).stdout)
