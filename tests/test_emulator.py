"""The emulator computes what a GPU would, and catches what it is meant to catch."""

import ctypes
import multiprocessing
import os
import re
import resource
import signal
import struct
import time

import numpy as np

import harness

INVALID_VALUE, OUT_OF_MEMORY, CAPTURE_UNSUPPORTED, CAPTURE_INVALIDATED = 1, 2, 900, 901
MAX_DYNAMIC_SHARED = 8
Word = ctypes.c_size_t


class Driver:
    """The fake driver with the kernels of `probes.cu`, a context and a stream."""

    def __init__(self):
        self.library = ctypes.CDLL(harness.EMULATOR / "libcuda.so.1")
        ctypes.CDLL(harness.EMULATOR / "probes.so")
        self.call("cuInit", 0)
        self.call("cuCtxSetCurrent", self.create("cuDevicePrimaryCtxRetain", 0))
        self.module = self.create("cuModuleLoadData", 0)
        self.stream = self.create("cuStreamCreate", 1)

    def call(self, name, *arguments, status=0):
        words = [Word(value) if isinstance(value, int) else value for value in arguments]
        got = getattr(self.library, name)(*words)
        assert got == status, f"{name} returned {got}, not {status}"

    def create(self, name, *arguments, status=0):
        handle = Word()
        self.call(name, ctypes.byref(handle), *arguments, status=status)
        return handle.value

    def array(self, values):
        """A device allocation that the test can see into."""
        address = self.create("cuMemAlloc_v2", values.nbytes)
        view = np.frombuffer((ctypes.c_char * values.nbytes).from_address(address), values.dtype)
        view[:] = values.ravel()
        return view

    def zeros(self, count):
        return self.array(np.zeros(count, "f4"))

    def function(self, name):
        return self.create("cuModuleGetFunction", self.module, f"probe_{name}".encode())

    def launch(self, name, given, output, *, blocks=1, threads=64, shared=0, count=1, status=0):
        config = struct.pack("7IPPI", blocks, 1, 1, threads, 1, 1, shared, self.stream, 0, 0)
        args = ctypes.c_char_p(struct.pack("PPq", given.ctypes.data, output.ctypes.data, count))
        function = self.function(name)
        self.call("cuLaunchKernelEx", config, function, ctypes.byref(args), 0, status=status)

    def run(self, *arguments, **options):
        self.launch(*arguments, **options)
        self.call("cuStreamSynchronize", self.stream)


class Probing(harness.TestCase):
    def probe(self, body, status=0, **settings):
        """Runs `body` on a fresh driver in a process of its own, and returns its stderr."""
        harness.build_emulator("probes")
        log = self.scratch / "stderr"

        def child():
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            signal.alarm(harness.HANG_SECONDS)
            os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 2)
            for name in [name for name in os.environ if name.startswith("PULSAR_EMULATOR_")]:
                del os.environ[name]
            os.environ.update({f"PULSAR_EMULATOR_{k}": str(v) for k, v in settings.items()})
            body(Driver())

        process = multiprocessing.get_context("fork").Process(target=child)
        process.start()
        process.join()
        self.assertEqual(process.exitcode, status, log.read_text())
        return log.read_text()


class Kernels(Probing):
    def test_blocks_sum_through_shuffles_and_barriers_in_either_order(self):
        def body(gpu):
            values, sums = np.arange(768, dtype="f4"), gpu.zeros(3)
            gpu.run("sum", gpu.array(values), sums, blocks=3, threads=256)
            np.testing.assert_array_equal(sums, values.reshape(3, 256).sum(1))

        self.probe(body)
        self.probe(body, REVERSE=1)

    def test_tiles_and_mma_multiply_matrices(self):
        def body(gpu):
            pair = np.random.default_rng(0).integers(-9, 9, (2, 16, 16)).astype("f2")
            product = gpu.zeros(256)
            gpu.run("product", gpu.array(pair), product, threads=32, shared=1024, count=2)
            np.testing.assert_array_equal(product, 2 * (pair[0] @ pair[1]).ravel())

        self.probe(body)
        self.probe(body, REVERSE=1)

    def test_an_old_card_has_no_tensor_cores(self):
        def body(gpu):
            gpu.run("product", gpu.zeros(256), gpu.zeros(256), threads=32, shared=1024)

        self.assertIn("no tensor core", self.probe(body, -signal.SIGABRT, CAPABILITY=6.1))

    def test_memory_is_garbage_until_it_is_written(self):
        def body(gpu):
            seen = gpu.zeros(4)
            gpu.run("unwritten", gpu.array(np.full(4, 7, "f4")), seen, threads=1, shared=32)
            np.testing.assert_array_equal(seen, [np.nan, np.nan, np.nan, 7])
            fresh = ctypes.string_at(gpu.create("cuMemAlloc_v2", 64), 64)
            self.assertTrue(all(np.isnan(np.frombuffer(fresh, t)).all() for t in ("f2", "f4")))

        self.probe(body)

    def test_a_race_ends_differently_in_reverse(self):
        for reverse, winner in ((0, 63), (1, 0)):

            def body(gpu, winner=winner):
                last = gpu.array(np.full(1, -1, "f4"))
                gpu.run("race", last, last)
                self.assertEqual(last[0], winner)

            self.probe(body, REVERSE=reverse)

    def test_launches_that_a_consumer_card_would_refuse_are_refused(self):
        def body(gpu):
            out, race = gpu.zeros(1), gpu.function("race")
            for shape in ({"blocks": 0}, {"blocks": 2**31}, {"threads": 65}, {"shared": 49153}):
                gpu.launch("race", out, out, status=INVALID_VALUE, **shape)
            raise_limit = ("cuFuncSetAttribute", race, MAX_DYNAMIC_SHARED)
            gpu.call(*raise_limit, 100 << 10, status=INVALID_VALUE)
            gpu.call(*raise_limit, 99 << 10)
            gpu.run("race", out, out, shared=99 << 10)

        self.probe(body)


FAULTS = {
    "overrun": r"block \(1, 0, 0\), thread \(0, 0, 0\): illegal address",
    "shared_overrun": r"thread \(48, 0, 0\): illegal address",
    "array_overrun": r"probes.cu:\d+: index 63 is outside",
    "shift": "shift by 32 bits",
    "misaligned": r"probes.cu:\d+: misaligned address",
    "exited_lane": "some lanes have exited",
    "skipped_barrier": "part of a warp exited",
    "split_barrier": "the block diverged",
}


@harness.for_each(FAULTS)
class Faults(Probing):
    def check_the_report_names_the_kernel_of_a(self, name):
        def body(gpu):
            gpu.run(name, gpu.zeros(64), gpu.zeros(64), blocks=2, shared=48)

        report = self.probe(body, -signal.SIGABRT)
        self.assertRegex(report, f"kernel probe_{name}, .*{FAULTS[name]}")


class Streams(Probing):
    def test_a_missing_dependency_shows(self):
        def body(gpu):
            for ordered, expected in ((False, 0), (True, 64)):
                values, total = gpu.zeros(64), gpu.zeros(1)
                copies, copied = gpu.create("cuStreamCreate", 1), gpu.create("cuEventCreate", 0)
                ones = np.ones(64, "f4").tobytes()
                gpu.call("cuMemcpyHtoDAsync_v2", values.ctypes.data, ones, len(ones), copies)
                gpu.call("cuEventRecord", copied, copies)
                if ordered:
                    gpu.call("cuStreamWaitEvent", gpu.stream, copied, 0)
                gpu.run("sum", values, total)
                self.assertEqual(total[0], expected)

        self.probe(body, PATIENCE_MS=1000 * harness.HANG_SECONDS)

    def test_a_graph_replays_and_can_wait_for_the_host(self):
        def body(gpu):
            mailbox, graph = gpu.zeros(3), Word()
            gpu.call("cuStreamBeginCapture_v2", gpu.stream, 1)
            gpu.launch("mailbox", mailbox, mailbox)
            gpu.call("cuStreamEndCapture", gpu.stream, ctypes.byref(graph))
            executable = gpu.create("cuGraphInstantiateWithFlags", graph, 0)
            for answer in (5, 8):
                mailbox[:] = 0
                gpu.call("cuGraphLaunch", executable, gpu.stream)
                while not mailbox[0]:
                    time.sleep(0.001)
                mailbox[1] = answer
                gpu.call("cuStreamSynchronize", gpu.stream)
                self.assertEqual(mailbox[2], answer + 1)

        self.probe(body)

    def test_allocating_spoils_a_capture(self):
        def body(gpu):
            gpu.call("cuStreamBeginCapture_v2", gpu.stream, 1)
            gpu.create("cuMemAlloc_v2", 8, status=CAPTURE_UNSUPPORTED)
            graph = ctypes.byref(Word())
            gpu.call("cuStreamEndCapture", gpu.stream, graph, status=CAPTURE_INVALIDATED)

        self.probe(body)

    def test_copies_and_allocations_keep_to_their_bounds(self):
        def body(gpu):
            copy = ("cuMemcpyHtoDAsync_v2", gpu.zeros(4).ctypes.data, bytes(17), 17, gpu.stream)
            gpu.call(*copy, status=INVALID_VALUE)
            gpu.create("cuMemAlloc_v2", 2**29, status=OUT_OF_MEMORY)
            gpu.create("cuMemHostAlloc", 8, 0, status=OUT_OF_MEMORY)

        self.probe(body, VRAM_GB=1, STOLEN_GB=0.5, PINNED_GB=0)

    def test_every_function_of_the_header_is_there(self):
        names = re.findall(r"\(\*(cu\w+)\)", (harness.ROOT / "vendor-headers/cuda.h").read_text())
        self.assertIn("cuInit", names)
        self.probe(lambda gpu: [getattr(gpu.library, name) for name in names])
