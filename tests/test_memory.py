"""A run keeps to its plan and to the machine's limits, and leaves the page cache alone."""

import ctypes
import mmap
import os
import resource

import numpy as np

import harness

TOKENS = range(3, 27)
LOCK_MEMORY = 14


def cached_share(path):
    """How much of a file is in the page cache."""
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY) as mapped:
        pages = ctypes.create_string_buffer(-(-len(mapped) // mmap.PAGESIZE))
        start = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(mapped)))
        assert ctypes.CDLL(None).mincore(start, ctypes.c_size_t(len(mapped)), pages) == 0
    return np.mean(np.frombuffer(pages, np.uint8) & 1)


def evict(path):
    with open(path, "rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


class Memory(harness.TestCase):
    def test_streaming_does_not_fill_the_page_cache(self):
        model = self.model("qwen3moe")
        run = ["-m", model, "--tokens", harness.token_list(TOKENS), "--cache-gb", 0]
        for io in ["uring", "pread", "buffered"]:
            evict(model)
            if cached_share(model) > 0.1:
                self.skipTest("the temporary folder is in memory")
            usage = self.json(*run, "--io", io)["usage"]
            self.assertGreater(usage["disk_read_bytes"], model.stat().st_size)
            self.assertLess(cached_share(model), 0.1, io)

    def test_no_locked_memory_is_needed(self):
        def forbid_locking():
            resource.setrlimit(resource.RLIMIT_MEMLOCK, (0, 0))
            harness.give_up_capability(LOCK_MEMORY)

        run = ["-m", self.model("qwen3moe"), "--tokens", "3,4", "--cache-gb", 0]
        limited = self.json(*run, preexec_fn=forbid_locking)
        self.assertGreater(limited["usage"]["disk_reads"], 0)
        self.assertEqual(limited["tokens"], self.json(*run)["tokens"])
