"""Kernels agree with their CPU twins, and give a sequence the same bits among others."""

import harness

# The emulator is too slow for all, so these take in each kind of state and of decode kernel.
CASES = [
    "its heads",
    "after a norm",
    "product q8_0 4800",
    "product q6_K",
    "experts q4_K",
    "attention window",
    "sparse attention by runs",
    "delta",
    "sampling",
]


@harness.on_cuda
@harness.for_each(CASES)
class Kernels(harness.TestCase):
    def check_the_selftest_passes_for(self, name):
        report = self.pulsar("selftest", "--quick", "--only", name).stdout
        self.assertRegex(report, r"[1-9]\d* passed, 0 failed")
