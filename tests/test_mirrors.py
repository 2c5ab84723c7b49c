"""Copies of a model on other drives share its reads, and never change a logit."""

import os
import shutil
import tempfile
from pathlib import Path

import numpy as np

import harness
import serving
from test_disk import STREAMED, TOKENS, Streaming

RUN = ["--tokens", "3,4", "-n", 24, "--ignore-eos"]


class Mirrored(Streaming):
    def mirror(self, model):
        """A folder with a copy of each of the model's files."""
        folder = Path(tempfile.mkdtemp(dir=self.scratch))
        for path in model.parent.glob("*.gguf"):
            shutil.copyfile(path, folder / path.name)
        return folder

    def shares(self, model, *arguments):
        """Each drive's share of the bytes of a run from disk."""
        drives = self.json("-m", model, *RUN, *arguments, env=STREAMED)["drives"]
        read_bytes = np.array([drive["read_bytes"] for drive in drives])
        return read_bytes / read_bytes.sum()


@harness.on_each_backend
@harness.for_each(["uring", "pread"])
class SameBits(Mirrored):
    def check_two_mirrors_of_a_split_model_change_no_logit(self, io):
        model = self.model("split")
        mirrors = ["--mirror", self.mirror(model), "--mirror", self.mirror(model), "--io", io]
        got, _ = self.stream(model, *mirrors, "--disk-faults", "seed=5,short,interrupt,reorder")
        np.testing.assert_array_equal(got, self.cached(model))

    def check_a_drive_that_fails_is_dropped_with_one_note(self, io):
        model = self.model("split")
        mirror, want = self.mirror(model), self.cached(model)
        for drive, folder in enumerate([model.parent, mirror], 1):
            faults = ["--disk-faults", f"slow=1,dead={drive}:20", "--io", io]
            got, notes = self.stream(model, "--mirror", mirror, *faults)
            self.assertEqual(notes.count(f"without the drive of {folder}:"), 1, notes)
            np.testing.assert_array_equal(got, want)

    def check_a_drive_that_hangs_holds_nothing_up(self, io):
        model = self.model("split")
        mirror, want = self.mirror(model), self.cached(model)
        for drive in 1, 2:
            faults = ["--disk-faults", f"slow=1,short,hang={drive}:20", "--io", io]
            np.testing.assert_array_equal(self.stream(model, "--mirror", mirror, *faults)[0], want)

    def check_a_copy_that_fails_once_is_kept_while_the_other_hangs(self, io):
        model = self.model("split")
        faults = ["--disk-faults", "slow=1,hang=2:20,fail=200", "--io", io]
        got, notes = self.stream(model, "--mirror", self.mirror(model), *faults)
        np.testing.assert_array_equal(got, self.cached(model))
        self.assertNotIn(f"without the drive of {model.parent}:", notes)


class Sharing(Mirrored):
    def test_a_drive_that_hangs_holds_nothing_up_in_the_deepest_queue(self):
        model = self.altered("qwen3moe", layers=2, experts=64, expert_width=384)
        run = ["-m", model, "--tokens", harness.token_list(range(3, 90)), "-n", 2, "--temp", 0]
        run += ["--no-warm", "--cache-gb", 0.06]
        faults = ["--mirror", self.mirror(model), "--disk-faults", "slow=1,hang=2:20", "--qd", 256]
        self.assertEqual(self.pulsar(*run, *faults).stdout, self.pulsar(*run).stdout)

    def test_reads_go_to_the_drives_by_their_rates(self):
        model = self.model("qwen3moe")
        mirror = ["--mirror", self.mirror(model), "--disk-faults"]
        self.assertGreater(min(self.shares(model, *mirror, "rate=5:5")), 0.3)
        self.assertGreater(self.shares(model, *mirror, "rate=2:6")[1], 0.55)
        self.assertGreater(self.shares(model, *mirror, "rate=6:2")[0], 0.55)

    def test_a_model_without_experts_is_loaded_from_both(self):
        model = self.model("qwen3")
        self.assertGreater(min(self.shares(model, "--mirror", self.mirror(model))), 0)

    def test_the_last_drive_is_never_dropped(self):
        model = self.model("qwen3moe")
        faults = ["--disk-faults", "slow=1,dead=2:1,fail=200", "--no-prefetch"]
        error = self.refusal(
            "-m", model, *RUN, "--mirror", self.mirror(model), *faults, env=STREAMED
        )
        self.assertIn(f"of {model}:", error)

    def test_a_server_outlives_a_mirror_that_is_overwritten(self):
        model = self.model("qwen3moe")
        mirror, body = self.mirror(model), {"max_tokens": 8, "temperature": 0, "logprobs": 2}
        plain = serving.Server(self, model, "--ctx", 64, env=STREAMED)
        server = serving.Server(self, model, "--ctx", 64, "--mirror", mirror, env=STREAMED)
        for prompt in [3], [4], [5]:
            answers = [
                it.json("/v1/completions", body | {"prompt": prompt}) for it in (plain, server)
            ]
            self.assertEqual(answers[0]["choices"], answers[1]["choices"])
            (mirror / model.name).write_bytes(model.read_bytes()[::-1])

    def test_an_ngram_table_is_read_from_a_mirror_once_its_own_file_fails(self):
        source, body = self.model("qwen4exp"), {"max_tokens": 4, "temperature": 0, "logprobs": 2}
        model = self.mirror(source) / source.name
        plain = serving.Server(self, source, "--ctx", 64, env=STREAMED)
        server = serving.Server(self, model, "--ctx", 64, "--mirror", source, env=STREAMED)
        for prompt in [3, 9], [4, 11]:
            answers = [
                it.json("/v1/completions", body | {"prompt": prompt}) for it in (plain, server)
            ]
            self.assertEqual(answers[0]["choices"], answers[1]["choices"])
            os.truncate(model, 4096)

    def test_a_copy_may_be_named_as_a_file_and_the_model_itself_is_no_mirror(self):
        model = self.model("qwen3moe")
        copy = (self.mirror(model) / model.name).rename(self.scratch / "another name.gguf")
        done = self.pulsar("-m", model, *RUN, "--mirror", model.parent, "--mirror", copy, "--json")
        self.assertIn(f"ignoring --mirror {model.parent}", done.stderr)
        self.assertEqual(done.stdout.count('"folder"'), 2)

    def test_no_output_overwrites_a_mirror(self):
        model = self.model("qwen3moe")
        mirror = self.mirror(model)
        dump = ["--tokens", harness.token_list(TOKENS), "--dump-logits", mirror / model.name]
        self.assertIn("the model itself", self.refusal("-m", model, "--mirror", mirror, *dump))


class Refusals(Mirrored):
    def refusals(self, model, mirror):
        """What a run and the plan both say."""
        said = self.refusal("-m", model, *RUN, "--mirror", mirror)
        self.assertEqual(self.refusal("plan", model, "--mirror", mirror), said)
        self.assertIn(f"--mirror {mirror}", said)
        return said

    def test_a_small_copy_with_any_byte_changed_is_refused(self):
        model = self.model("split")
        mirror = self.mirror(model)
        copy = max(mirror.iterdir())
        sound = copy.read_bytes()
        for at in np.random.default_rng(1).integers(len(sound) // 4, len(sound), 4):
            copy.write_bytes(sound[:at] + bytes([sound[at] ^ 1]) + sound[at + 1 :])
            self.assertIn(f"differ at byte {at}", self.refusals(model, mirror))

    def test_a_large_copy_is_compared_whole_once_and_again_after_any_write(self):
        model = self.altered("qwen3moe", layers=1, experts=64, expert_width=384)
        self.assertGreater(model.stat().st_size, 32 << 20)
        copy = self.mirror(model) / model.name
        run = ["-m", model, "--tokens", 3, "-n", 1, "--mirror", copy]
        self.pulsar(*run)
        record = Path(f"{copy}.compared")
        written = record.stat().st_mtime_ns
        self.pulsar(*run)
        self.assertEqual(record.stat().st_mtime_ns, written)
        # Most of these are in no sample, and the file's time is put back.
        about = copy.stat()
        for at in range(about.st_size // 2, about.st_size // 2 + 3 * 4096, 4096):
            with copy.open("r+b") as file:
                sound = os.pread(file.fileno(), 1, at)
                os.pwrite(file.fileno(), bytes([sound[0] ^ 1]), at)
                os.utime(copy, ns=(about.st_atime_ns, about.st_mtime_ns))
                self.assertIn(f"differ at byte {at}", self.refusal(*run))
                os.pwrite(file.fileno(), sound, at)
        record.write_bytes(b"\xff damaged")
        self.pulsar(*run)

    def test_an_unfinished_copy_is_refused(self):
        model = self.model("split")
        mirror = self.mirror(model)
        copy = max(mirror.iterdir())
        size = copy.stat().st_size
        os.truncate(copy, size // 2)
        self.assertRegex(self.refusals(model, mirror), "truncated.*\n  copy the file there again")
        os.truncate(copy, size)
        self.assertRegex(self.refusals(model, mirror), "unfinished|differ")
        copy.unlink()
        self.assertIn(f"it has no {copy.name}", self.refusals(model, mirror))
        self.assertIn("no such folder", self.refusals(model, mirror / "unmounted"))

    def test_another_model_of_the_same_name_is_refused(self):
        model = self.model("qwen3moe")
        shutil.copyfile(self.model("olmoe"), self.scratch / model.name)
        self.assertIn("is not a copy of", self.refusals(model, self.scratch))
