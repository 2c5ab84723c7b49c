"""However the disk behaves, a run gives the same logits or one clear error."""

import ctypes
import errno
import os
import platform
import struct
import subprocess

import numpy as np

import harness
import serving

TOKENS = range(3, 27)
STREAMED = {"PULSAR_CACHE_GB": 0, "PULSAR_DEV_CACHE_GB": 0, "PULSAR_NO_WARM": 1}
IO_URING_CALLS = {"setup": 425, "enter": 426}
PREAD = {"x86_64": 17, "aarch64": 67}[platform.machine()]


def forbid(call, error, arguments):
    """Makes a system call fail from here on, as a container's seccomp profile does.

    `arguments` narrows that to calls with these 32-bit values, by index.
    """
    load, skip_unless_equal, answer = 0x20, 0x15, 0x06
    words = [(0, call)] + [(16 + 8 * index, value) for index, value in arguments.items()]
    program = [(answer, 0, 0, 0x0005_0000 | error), (answer, 0, 0, 0x7FFF_0000)]
    for offset, value in words:
        program[:0] = [(load, 0, 0, offset), (skip_unless_equal, 0, len(program) - 1, value)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *op) for op in program))
    prctl, word = ctypes.CDLL(None).prctl, ctypes.c_ulong
    no_new_privileges, set_seccomp, by_filter = 38, 22, word(2)
    prctl(no_new_privileges, word(1), word(0), word(0), word(0))
    if prctl(set_seccomp, by_filter, struct.pack("HP", len(program), ctypes.addressof(code))):
        raise OSError("no seccomp")


class Streaming(harness.TestCase):
    def stream(self, model, *arguments, **options):
        """Decodes through the smallest caches. Returns the logits and what went to stderr."""
        dump = self.scratch / "streamed.bin"
        forcing = ["--tokens", harness.token_list(TOKENS), "--teacher-force", "--dump-logits", dump]
        done = self.pulsar("-m", model, *forcing, "--batch", 1, *arguments, env=STREAMED, **options)
        return harness.read_logits(dump), done.stderr

    def cached(self, model):
        return self.logits(model, TOKENS, "--batch", 1, "--no-warm")


@harness.on_each_backend
@harness.for_each(["uring", "pread", "buffered"])
class Faults(Streaming):
    def check_short_interrupted_and_reordered_reads_change_no_logit(self, io):
        model = self.model("split")
        got, _ = self.stream(model, "--io", io, "--disk-faults", "seed=5,short,interrupt,reorder")
        np.testing.assert_array_equal(got, self.cached(model))

    def check_a_failed_read_ends_in_one_error_that_names_the_file(self, io):
        model = self.model("qwen3moe")
        faulty = ["--io", io, "--no-prefetch", "--disk-faults", "fail=100"]
        error = self.refusal("-m", model, "--tokens", "3,4", "-n", 64, *faulty, env=STREAMED)
        self.assertIn("cannot read an expert", error)
        self.assertIn(model.name, error)


@harness.for_each(["uring", "pread"])
class Stopping(harness.TestCase):
    def check_an_idle_server_ends_though_its_warm_start_hangs(self, io):
        faults = ["--io", io, "--disk-faults", "hang=1:1", "--gpu", "off"]
        server = serving.Server(self, self.model("qwen3moe"), "--ctx", 64, *faults)
        server.process.terminate()
        self.assertEqual(server.process.wait(harness.HANG_SECONDS), 0)


@harness.on_each_backend
class Recovery(harness.TestCase):
    def test_a_request_that_a_failed_read_ended_is_exact_when_sent_again(self):
        model = self.model("qwen35moe")  # A failed step spoils its recurrent state.
        path = "/v1/completions"
        body = {"prompt": [3], "max_tokens": 6, "temperature": 0, "logprobs": 2}

        def serve(*faults):
            settings = ["--ctx", 64, "--no-prefetch", *faults]
            return serving.Server(self, model, *settings, env=STREAMED)

        want = serve().json(path, body)["choices"]
        for read in 2, 100:
            server = serve("--disk-faults", f"fail={read}")
            server.fetch(path, body, status=500)
            self.assertEqual(server.json(path, body)["choices"], want)


class Fallbacks(Streaming):
    def stream_without(self, model, call, error, arguments):
        if "O_DIRECT" in self.stream(model)[1]:
            self.skipTest("the temporary folder has no O_DIRECT to fall back from")
        try:
            return self.stream(model, preexec_fn=lambda: forbid(call, error, arguments))
        except subprocess.SubprocessError as failure:
            if "preexec_fn" not in str(failure):
                raise
            self.skipTest("seccomp filters are not available")

    def start_endless(self, model):
        """A run that has given its first token, and goes on reading experts."""
        endless = ["--tokens", "3,4", "-n", "2000", "--ignore-eos", "--disk-faults", "slow=2"]
        command = [harness.BINARY, "-m", model, *endless]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        run = subprocess.Popen(command, env=self.environment(STREAMED), **pipes)
        run.stdout.read(1)
        return run

    def test_a_refusal_of_direct_reads_is_noted_once_for_all_shards(self):
        model = self.model("split")
        got, notes = self.stream(model, "--disk-faults", "no-direct")
        self.assertEqual(notes.count("using buffered reads"), 1, notes)
        np.testing.assert_array_equal(got, self.cached(model))

    def test_direct_reads_refused_only_at_the_first_read_fall_back_too(self):
        model = self.model("qwen3moe")
        first_sector = {2: 4096, 3: 0}
        got, notes = self.stream_without(model, PREAD, errno.EINVAL, first_sector)
        self.assertEqual(notes.count("using buffered reads"), 1, notes)
        np.testing.assert_array_equal(got, self.cached(model))

    def test_io_uring_forbidden_by_seccomp_falls_back_to_pread(self):
        model = self.model("qwen3moe")
        for name, call in IO_URING_CALLS.items():
            got, notes = self.stream_without(model, call, errno.EPERM, {})
            self.assertEqual(notes.count("using pread threads"), 1, f"{name}: {notes}")
            np.testing.assert_array_equal(got, self.cached(model))

    def test_io_uring_that_takes_no_more_reads_ends_in_one_error(self):
        model = self.model("qwen3moe")
        self.stream_without(model, IO_URING_CALLS["setup"], errno.EPERM, {})
        for error in [errno.EAGAIN, errno.EPERM]:

            def allow_only_the_probe(error=error):
                for reads in range(2, 65):
                    forbid(IO_URING_CALLS["enter"], error, {1: reads})

            run = ["-m", model, "--tokens", "3,4", "--io", "uring"]
            if "using pread" in self.pulsar(*run, env=STREAMED).stderr:
                self.skipTest("there is no io_uring")
            said = self.refusal(*run, env=STREAMED, preexec_fn=allow_only_the_probe)
            self.assertIn("--io pread", said)

    def test_a_very_slow_disk_gets_one_warning_with_its_rate(self):
        _, notes = self.stream(self.model("qwen3moe"), "--disk-faults", "stall=1:3100")
        self.assertRegex(notes, r"warning: the disk gives only \d+\.\d MB/s")
        self.assertEqual(notes.count("warning:"), 1, notes)

    def test_a_file_truncated_while_running_is_named(self):
        model = self.model("qwen3moe")
        with self.start_endless(model) as run:
            os.truncate(model, 5000)
            stderr = run.communicate(timeout=harness.HANG_SECONDS)[1].decode()
        self.assertEqual((run.returncode, stderr.count("error:")), (1, 1), stderr)
        self.assertIn(f"{model.name}: the file was truncated while in use", stderr)
