"""The census that a run leaves beside its model, and the hotlists made from it."""

import contextlib
import os
import re
import resource
import signal
import struct
import subprocess
from pathlib import Path

import numpy as np

import harness
import serving

TOKENS = harness.token_list(range(3, 23))
SMALL_CACHES = {"PULSAR_CACHE_GB": 0, "PULSAR_DEV_CACHE_GB": 0}
OVERRIDE_PERMISSIONS = 1


def census_of(model):
    return Path(f"{model}.warm")


def counts(text):
    """A row for each layer."""
    rows = re.findall(r"^layer \d+: (.*)$", text, re.MULTILINE)
    return np.array([row.split() for row in rows], dtype=int)


def has_signal(pid, field, number):
    """Whether a signal is in a mask of a process, such as SigCgt (caught) or ShdPnd (pending)."""
    mask = re.search(rf"{field}:\s*(\w+)", Path(f"/proc/{pid}/status").read_text())[1]
    return int(mask, 16) >> (number - 1) & 1


class Runs(harness.TestCase):
    def run_prompt(self, model, *arguments, **options):
        return self.pulsar("-m", model, "--tokens", TOKENS, "-n", 1, *arguments, **options)

    def start(self, model, *arguments, within=()):
        command = [*within, harness.BINARY, "-m", model, "--tokens", TOKENS, *arguments]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen(command, env=self.environment(SMALL_CACHES), **pipes)

    def warm_model(self, name="qwen3moe"):
        """A model that has been run once, and the counts that this left."""
        model = self.model(name)
        self.run_prompt(model)
        return model, counts(census_of(model).read_text())


class Census(Runs):
    def test_runs_add_up_even_at_once(self):
        model, once = self.warm_model()
        self.assertGreater(once.sum(), 0)
        for run in [self.start(model, "-n", "1") for _ in range(4)]:
            run.communicate(timeout=harness.HANG_SECONDS)
        np.testing.assert_array_equal(counts(census_of(model).read_text()), 5 * once)
        self.assertEqual(set(model.parent.iterdir()), {model, census_of(model)})

    def test_no_warm_neither_reads_nor_writes_it(self):
        model = self.model("qwen3moe")
        census_of(model).write_text("damaged")
        self.assertNotIn(".warm", self.run_prompt(model, "--no-warm").stderr)
        self.assertEqual(census_of(model).read_text(), "damaged")

    def test_a_damaged_one_is_noted_and_replaced(self):
        model, once = self.warm_model()
        good = census_of(model).read_bytes()
        for contents, cause in [
            (b"", "damaged"),
            (good[: len(good) // 2], "damaged"),
            (good.replace(b": ", b": 1", 1), "checksum"),
        ]:
            census_of(model).write_bytes(contents)
            self.assertRegex(self.run_prompt(model).stderr, f"note: ignoring .*warm: .*{cause}")
            np.testing.assert_array_equal(counts(census_of(model).read_text()), once)

    def test_a_foreign_one_is_kept_and_the_model_gets_its_own(self):
        other, once = self.warm_model()
        foreign = census_of(self.warm_model("granitemoe")[0])
        for contents, cause in [
            (census_of(other).read_bytes().replace(b"census 1", b"census 2"), "version 2"),
            (foreign.read_bytes(), "another model"),
            (bytes(range(240)), "another model"),
        ]:
            model = self.model("qwen3moe")
            census_of(model).write_bytes(contents)
            self.assertRegex(self.run_prompt(model).stderr, f"note: ignoring .*warm: .*{cause}")
            self.assertNotIn("ignoring", self.run_prompt(model).stderr)
            self.assertEqual(census_of(model).read_bytes(), contents)
            np.testing.assert_array_equal(counts(self.pulsar("hotlist", model).stdout), 2 * once)
        self.assertIn("another model's census", self.refusal("hotlist", model, "-o", foreign))

    def test_one_that_cannot_be_written_does_not_fail_the_run(self):
        model = self.model("qwen3moe")
        census_of(model).mkdir()
        self.assertEqual(self.run_prompt(model).stderr.count("cannot be written"), 1)

    def test_a_read_only_folder_is_fine(self):
        model, once = self.warm_model()
        model.parent.chmod(0o555)
        self.addCleanup(model.parent.chmod, 0o755)
        done = self.run_prompt(
            model, preexec_fn=lambda: harness.give_up_capability(OVERRIDE_PERMISSIONS)
        )
        self.assertEqual(done.stderr.count("cannot be written"), 1, done.stderr)
        np.testing.assert_array_equal(counts(census_of(model).read_text()), once)

    def test_death_in_the_middle_of_a_write_leaves_the_old_one_and_in_time_no_litter(self):
        def die_at_byte_100():
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))

        model, once = self.warm_model()
        self.run_prompt(model, preexec_fn=die_at_byte_100, status=-signal.SIGXFSZ)
        (draft,) = set(model.parent.iterdir()) - {model, census_of(model)}
        os.utime(draft, (0, 0))
        self.run_prompt(model)
        np.testing.assert_array_equal(counts(census_of(model).read_text()), 2 * once)
        self.assertFalse(draft.exists())

    def test_it_is_saved_on_sigint_and_sigterm(self):
        for number in (signal.SIGINT, signal.SIGTERM):
            model = self.model("qwen3moe")
            with self.start(model, "-n", "2000", "--ignore-eos", "--disk-faults", "slow=2") as run:
                run.stdout.read(1)
                run.send_signal(number)
                run.communicate(timeout=harness.HANG_SECONDS)
            self.assertEqual(run.returncode, -number)
            self.assertGreater(counts(census_of(model).read_text()).sum(), 0)

    def test_the_original_pulsars_is_imported(self):
        model, once = self.warm_model()
        tensors = harness.conformance_case("qwen3moe")[0].weights().tensors
        gate = tensors["blk.1.ffn_gate_exps.weight"]
        matrix = gate.data.reshape(gate.shape[-1], -1)[2].tobytes()
        census_of(model).write_bytes(
            struct.pack("<3Q", model.read_bytes().index(matrix), len(matrix), 77)
        )
        want = np.zeros_like(once)
        want[1, 2] = 77
        np.testing.assert_array_equal(counts(self.pulsar("hotlist", "-m", model).stdout), want)


class Signals(Runs):
    def insist(self, run, pid):
        """Sends SIGTERM until the run ends."""
        serving.wait_for(lambda: has_signal(pid, "SigCgt", signal.SIGTERM))
        with contextlib.suppress(ProcessLookupError):
            serving.wait_for(lambda: run.poll() is not None or os.kill(pid, signal.SIGTERM))

    def test_one_that_timeout_sends_twice_still_saves_the_census(self):
        model = self.model("qwen3moe")
        with self.start(model, "-n", "2000", "--ignore-eos", "--disk-faults", "slow=30") as run:
            run.stdout.read(1)
            run.terminate()
            while has_signal(run.pid, "ShdPnd", signal.SIGTERM):
                pass
            run.terminate()
            run.communicate(timeout=harness.HANG_SECONDS)
        self.assertTrue(census_of(model).exists())

    def test_a_later_one_ends_a_run_that_is_stuck(self):
        with self.start(self.model("qwen3moe"), "--disk-faults", "stall=1:200000") as run:
            self.insist(run, run.pid)
        self.assertEqual(run.returncode, -signal.SIGTERM)

    def test_it_does_so_for_the_first_process_of_a_container_too(self):
        container = ["unshare", "--map-root-user", "--pid", "--kill-child"]
        probe = " ".join([*container, "cat /proc/thread-self/children"])
        if subprocess.getstatusoutput(probe)[0]:
            self.skipTest("PID namespaces are not available")
        stuck = ["--disk-faults", "stall=1:200000"]
        with self.start(self.model("qwen3moe"), *stuck, within=container) as run:
            children = Path(f"/proc/{run.pid}/task/{run.pid}/children")
            self.insist(run, int(serving.wait_for(children.read_text)))
        self.assertEqual(run.returncode, 128 + signal.SIGTERM)


class Serving(serving.TestCase):
    def test_a_server_saves_it_in_a_pause(self):
        self.serve().chat()
        serving.wait_for(census_of(self.scratch / "scripted.gguf").exists)

    def test_a_save_that_failed_is_made_up_for(self):
        census = census_of(self.scratch / "scripted.gguf")
        census.mkdir()
        server = self.serve()
        server.chat()
        serving.wait_for(lambda: "cannot be written" in server.log())
        census.rmdir()
        server.stop()
        self.assertGreater(counts(census.read_text()).sum(), 0)


class Hotlists(Runs):
    def exported(self):
        hotlist = self.scratch / "shared.hotlist"
        self.pulsar("hotlist", "-m", self.warm_model()[0], "-o", hotlist)
        return hotlist

    def test_one_given_or_found_seeds_a_first_run_unless_turned_off(self):
        hotlist, model = self.exported(), self.model("qwen3moe")

        def seeded(*arguments):
            return "starting from" in self.run_prompt(model, "--no-warm", *arguments).stderr

        self.assertEqual([seeded(), seeded("--hotlist", hotlist)], [False, True])
        hotlist.rename(f"{model}.hotlist")
        self.assertEqual([seeded(), seeded("--no-hotlist")], [True, False])

    def test_one_suits_a_model_with_its_nextn_block_and_without(self):
        models = [self.altered("hy_v3", layers=2, nextn=nextn) for nextn in (True, False)]
        hotlist = self.scratch / "shared.hotlist"
        for source, other in [models, models[::-1]]:
            self.run_prompt(source)
            self.pulsar("hotlist", "-m", source, "-o", hotlist)
            seeded = self.run_prompt(other, "--no-warm", "--hotlist", hotlist)
            self.assertIn("starting from", seeded.stderr)

    def test_a_census_that_counts_the_nextn_block_is_still_read(self):
        model = self.altered("hy_v3", layers=2, nextn=True)
        census_of(model).write_text(
            "pulsar-census 1\nshape hy-v3 blocks=3 width=256\nname conformance hy_v3\n"
            "layer 1: 0 2 0 0 2 1 3 1\nchecksum b2769baee835fbd7\n"
        )
        exported = self.pulsar("hotlist", "-m", model).stdout
        self.assertEqual(counts(exported).tolist(), [[0, 2, 0, 0, 2, 1, 3, 1]])
        self.assertIn("blocks=2 ", exported)

    def test_its_counts_stay_out_of_the_census(self):
        hotlist, model = self.exported(), self.model("qwen3moe")
        self.run_prompt(model, "--hotlist", hotlist)
        self.assertEqual(census_of(model).read_text(), hotlist.read_text())

    def test_one_that_was_named_must_be_usable(self):
        model = self.model("granitemoe")
        for hotlist, cause in [
            (self.exported(), "another model"),
            (self.scratch / "absent", "no such file"),
            (self.scratch, "not a file"),
            (model, "not a census or a hotlist"),
        ]:
            self.assertIn(cause, self.refusal("-m", model, "--tokens", 3, "--hotlist", hotlist))

    def test_export_needs_a_census_and_never_overwrites_the_model(self):
        self.assertIn("run the model", self.refusal("hotlist", "-m", self.model("qwen3moe")))
        model, _ = self.warm_model()
        self.assertIn("the model itself", self.refusal("hotlist", "-m", model, "-o", model))
