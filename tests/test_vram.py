"""By the driver's own count, a run keeps to the VRAM that its plan states, however long it is."""

import json
import subprocess
import sys

import harness

CONTEXT = 10_752
QUERY = ["nvidia-smi", "--query-compute-apps=pid,used_memory", "--format=csv,noheader,nounits"]
BARE_CONTEXT = """
import ctypes, sys
cuda, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
print(cuda.cuInit(0) or cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0), flush=True)
sys.stdin.read()
"""


def vram_bytes(process):
    listed = subprocess.run(QUERY, capture_output=True, text=True, check=True).stdout
    rows = (line.split(", ") for line in listed.splitlines())
    return sum(int(mib) << 20 for pid, mib in rows if pid == str(process.pid) and mib.isdigit())


@harness.on_backends("gpu")
class Vram(harness.TestCase):
    def context_bytes(self):
        """What any CUDA program takes. The plan divides what is free after that."""
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen([sys.executable, "-c", BARE_CONTEXT], **pipes) as process:
            self.assertEqual(process.stdout.readline(), b"0\n")
            return vram_bytes(process) or self.skipTest("nvidia-smi does not list our processes")

    def watched(self, *arguments):
        """A run's result, and the most VRAM that it was seen to hold."""
        command, peak = [harness.BINARY, *map(str, arguments), "--json"], 0
        with open(self.scratch / "result.json", "w+") as output:
            with subprocess.Popen(command, env=self.environment(), stdout=output) as process:
                while process.poll() is None:
                    peak = max(peak, vram_bytes(process))
            self.assertEqual(process.returncode, 0)
            output.seek(0)
            return json.load(output), peak

    def test_a_long_reply_and_a_full_prompt_keep_to_the_plan(self):
        bare = self.context_bytes()
        run = ["-m", self.altered("qwen3moe", layers=2), "--ctx", CONTEXT, "--ignore-eos"]
        run += ["--cache-gb", 0, "--dev-cache-gb", 0]
        for prompt, generated in [(600, 10_000), (CONTEXT - 1000, 1000)]:
            tokens = harness.token_list(index % 300 for index in range(prompt))
            result, peak = self.watched(*run, "--tokens", tokens, "-n", generated)
            self.assertEqual(len(result["tokens"]), generated)
            self.assertGreater(peak, bare)
            self.assertLess(peak - bare, result["devices"][0]["used_bytes"])
