"""A model that changes, between runs or during one, gives no wrong answer."""

import os
import shutil
import signal
import subprocess

import edits
import harness

PROMPT = ["--tokens", harness.token_list(range(3, 43)), "--no-warm", "--ignore-eos"]


def keeping_its_date(model, change):
    before = model.stat()
    change()
    os.utime(model, ns=(before.st_atime_ns, before.st_mtime_ns))


class BetweenRuns(harness.TestCase):
    def reused_tokens(self, model):
        run = ["-m", model, *PROMPT, "-n", 1, "--state-dir", self.scratch / "states"]
        return self.json(*run)["reused_tokens"]

    def test_a_state_is_tied_to_the_metadata(self):
        model = self.model("llama")
        other = self.altered("llama", edits.keys({"rope.freq_base": 777.0}))
        self.assertEqual([self.reused_tokens(model) for _ in range(2)], [0, 39])
        keeping_its_date(model, lambda: shutil.copyfile(other, model))
        self.assertEqual([self.reused_tokens(model) for _ in range(2)], [0, 39])

    def test_a_state_is_tied_to_the_weights_but_not_to_the_models_name(self):
        model = self.model("llama")
        self.reused_tokens(model)
        model = model.rename(model.with_name("moved.gguf"))
        self.assertEqual(self.reused_tokens(model), 39)
        tensors = self.json("inspect", model)["tensors"]
        tensor = next(t for t in tensors if t["name"] == "blk.0.attn_v.weight")
        edited = bytearray(model.read_bytes())
        edited[tensor["offset"] + tensor["bytes"] // 2] ^= 1
        keeping_its_date(model, lambda: model.write_bytes(edited))
        self.assertEqual(self.reused_tokens(model), 0)

    def test_only_their_owner_can_read_states_old_or_new(self):
        folder = shutil.copytree(harness.TESTS / "states", self.scratch / "states")
        run = ["-m", self.model("llama"), *PROMPT, "--state-dir", folder]
        self.pulsar(*run, preexec_fn=lambda: os.umask(0))
        self.assertEqual([path.stat().st_mode & 0o777 for path in folder.iterdir()], [0o600] * 2)


@harness.on_each_backend
class DuringARun(harness.TestCase):
    def run_through(self, change):
        """The status and stderr of a run that streams, and is held up for `change`."""
        model = self.model("qwen3moe")
        run = ["-m", model, "--tokens", "3,4", "-n", 60, "--ignore-eos", "--disk-faults", "slow=2"]
        command = [harness.BINARY, *map(str, [*run, "--state-dir", self.scratch / "states"])]
        env = self.environment({"PULSAR_CACHE_GB": 0, "PULSAR_DEV_CACHE_GB": 0})
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        with subprocess.Popen(command, env=env, **pipes) as process:
            process.stdout.read(1)
            os.kill(process.pid, signal.SIGSTOP)
            change(model)
            os.kill(process.pid, signal.SIGCONT)
            said = process.communicate(timeout=harness.HANG_SECONDS)[1].decode()
        return process.returncode, said

    def test_overwriting_ends_it_and_saves_no_state(self):
        def overwrite(model):
            with open(model, "r+b") as file:
                file.write(model.read_bytes()[::-1])

        for change in (overwrite, lambda model: keeping_its_date(model, lambda: overwrite(model))):
            status, said = self.run_through(change)
            self.assertEqual(status, 1, said)
            self.assertIn("qwen3moe.gguf: the file was modified while in use", said)
            self.assertEqual(list((self.scratch / "states").iterdir()), [])

    def test_moving_another_file_over_it_does_no_harm(self):
        def replace(model):
            model.chmod(0o444)
            self.model("llama").rename(model)

        status, said = self.run_through(replace)
        self.assertEqual(status, 0, said)


class ChosenContext(harness.TestCase):
    def test_a_one_shot_run_ends_where_the_models_training_does(self):
        model = self.altered("llama", edits.keys({"context_length": 48}))
        run = ["-m", model, *PROMPT, "-n", 20]
        self.assertEqual(len(self.json(*run)["tokens"]), 9)
        self.assertEqual(len(self.json(*run, "--ctx", 64)["tokens"]), 20)
        self.assertIn("--ctx", self.refusal("-m", model, "--tokens", harness.token_list(range(49))))

    def test_minimax_without_its_indexer_stops_where_the_indexer_would_matter(self):
        run = ["--tokens", harness.token_list([3] * 2049), "-m", self.model("minimax-m3-dense")]
        self.assertIn("the context holds 2048", self.refusal(*run))
