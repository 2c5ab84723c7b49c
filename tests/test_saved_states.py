"""A saved state survives signals, damage and other processes, and never changes an answer."""

import signal
import subprocess

import harness

PROMPT = list(range(3, 43))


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

    def test_sigint_and_sigterm_save_it_and_sigkill_does_no_harm(self):
        for number, reused in [(signal.SIGINT, 40), (signal.SIGTERM, 40), (signal.SIGKILL, 0)]:
            self.folder = self.scratch / number.name
            with self.start("-n", 2000, "--disk-faults", "slow=1") as run:
                run.stdout.read(1)
                run.send_signal(number)
                run.communicate(timeout=harness.HANG_SECONDS)
            self.assertEqual((run.returncode, self.reused_tokens()), (-number, reused))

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
