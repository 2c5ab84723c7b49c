"""A saved state survives signals, damage and other processes, and never changes an answer."""

import json
import os
import shlex
import shutil
import signal
import subprocess

import harness

PROMPT = list(range(3, 43))
VERSION_1 = {
    "deepseek4": ("175571be2d300908-2a8311a8bbf0c957", 289352),
    "gemma4": ("7f56e01a379e717b-18b61712f554ae64", 57416),
    "glm-dsa": ("24ea0f5d775db7a0-2fd60c95758e9b3d", 21560),
    "qwen35moe": ("9ac5432d71ef74bd-31b5f57e654310dc", 3264584),
}


class SavedStates(harness.TestCase):
    def setUp(self):
        self.folder = self.scratch / "states"
        self.common = ["-m", self.model("qwen3moe"), "--batch", 1, "--no-warm", "--ignore-eos"]

    def start(self, *arguments):
        run = [*self.common, "--tokens", harness.token_list(PROMPT), "--state-dir", self.folder]
        command = [harness.BINARY, *map(str, [*run, "--cache-gb", 0, *arguments])]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen(command, env=self.environment(), **pipes)

    def reused_tokens(self):
        """By a longer prompt, whose answer must be that of a fresh start."""
        run = [*self.common, "--tokens", harness.token_list([*PROMPT, 1, 2]), "-n", 4]
        resumed = self.json(*run, "--state-dir", self.folder)
        self.assertEqual(resumed["tokens"], self.json(*run)["tokens"])
        return resumed["reused_tokens"]

    def test_signals_that_can_be_caught_save_it_and_sigkill_does_no_harm(self):
        caught = [(number, 40) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)]
        for number, reused in [*caught, (signal.SIGKILL, 0)]:
            self.folder = self.scratch / number.name
            with self.start("-n", 2000, "--disk-faults", "slow=1") as run:
                run.stdout.read(1)
                run.send_signal(number)
                run.communicate(timeout=harness.HANG_SECONDS)
            self.assertEqual((run.returncode, self.reused_tokens()), (-number, reused))

    def test_a_full_disk_evicts_the_oldest(self):
        run = [*self.common, "-n", 1, "--state-dir", self.folder, "--json", "--tokens"]
        self.pulsar(*run, harness.token_list(PROMPT))
        (state,) = self.folder.iterdir()
        mount = f"mount -t tmpfs -o size={state.stat().st_size * 5 // 2} none {self.folder}"
        within = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
        if not shutil.which("unshare") or subprocess.run([*within, mount]).returncode:
            self.skipTest("mount namespaces are not available")
        prompts = [harness.token_list(range(first, first + 40)) for first in (3, 4, 5, 5, 4, 3)]
        runs = [shlex.join(map(str, [harness.BINARY, *run, prompt])) for prompt in prompts]
        script = " && ".join([mount, *runs])
        done = subprocess.run([*within, script], env=self.environment(), capture_output=True)
        reused = [json.loads(line)["reused_tokens"] for line in done.stdout.splitlines()]
        self.assertEqual(reused, [0, 0, 0, 39, 39, 0], done.stderr)

    def test_processes_share_a_folder(self):
        for run in [self.start("-n", generated) for generated in (2, 2, 5, 9)]:
            said = run.communicate(timeout=harness.HANG_SECONDS)[1]
            self.assertEqual(run.returncode, 0, said)
        self.assertEqual(self.reused_tokens(), len(PROMPT))

    def test_a_damaged_one_is_noted_and_not_used(self):
        self.start("-n", 2).communicate(timeout=harness.HANG_SECONDS)
        (state,) = self.folder.iterdir()
        state.write_bytes(state.read_bytes()[:-100] + bytes(100))
        said = self.start("-n", 2).communicate(timeout=harness.HANG_SECONDS)[1]
        self.assertIn(b"note: discarding the saved state", said)
        self.assertNotIn(b"reused", said)

    def test_those_of_another_model_are_noted_and_kept(self):
        self.start("-n", 2).communicate(timeout=harness.HANG_SECONDS)
        run = ["-m", self.model("llama"), "--tokens", "3,4,5", "--state-dir", self.folder]
        self.assertIn("note: ignoring the states", self.pulsar(*run).stderr)
        self.assertNotIn("ignoring", self.pulsar(*run).stderr)
        self.assertEqual(self.reused_tokens(), len(PROMPT))


class Upgrades(harness.TestCase):
    """What an earlier release saved must go on working. `states/` is never to be written again."""

    def undated(self, name):
        model = self.model(name)
        os.utime(model, (0, 0))
        return ["-m", model, "--batch", 1, "--no-warm", "--ignore-eos"]

    def test_a_file_of_version_1_is_resumed(self):
        folder = shutil.copytree(harness.TESTS / "states", self.scratch / "states")
        run = [*self.undated("qwen3moe"), "--tokens", "3,4,5,6,7,8", "-n", 4]
        resumed = self.json(*run, "--state-dir", folder)
        self.assertEqual(resumed["reused_tokens"], 4)
        self.assertEqual(resumed["tokens"], self.json(*run)["tokens"])

    def test_other_kinds_of_state_keep_their_names_and_sizes(self):
        for name, want in VERSION_1.items():
            folder = self.scratch / name
            self.pulsar(*self.undated(name), "--tokens", "3,4,5,6", "-n", 1, "--state-dir", folder)
            self.assertEqual(
                [(path.stem, path.stat().st_size) for path in folder.iterdir()], [want]
            )
