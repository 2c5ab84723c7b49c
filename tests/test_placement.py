"""Where an expert is, and how it got there, never changes a bit of the logits."""

import re

import numpy as np

import harness

TOKENS = [7 * i % 317 for i in range(32)]
BATCHES = {"decoding": 1, "appending": 5, "prefilling": 20}


def caches(gib):
    return {"PULSAR_CACHE_GB": gib, "PULSAR_DEV_CACHE_GB": gib}


def size_gib(model):
    return sum(shard.stat().st_size for shard in model.parent.glob("*.gguf")) / 2**30


class Runs(harness.TestCase):
    def forced(self, model, batch, *arguments, env=None, warm=False):
        """The logits, and the counters of the expert tiers."""
        dump = self.scratch / "logits.bin"
        forcing = ["--tokens", harness.token_list(TOKENS), "--teacher-force", "--dump-logits", dump]
        env = {"PULSAR_BATCH": batch, "PULSAR_NO_WARM": int(not warm), **(env or {})}
        usage = self.json("-m", model, *forcing, *arguments, env=env)["usage"]
        return harness.read_logits(dump), usage

    def assert_streamed(self, usage, batch):
        self.assertGreater(usage["disk_hits"], 0)
        self.assertGreater(usage["disk_reads"], 0)
        self.assertGreater(usage["host_evictions"] + usage["vram_evictions"], 0)
        # The mailbox declines a step whose misses these caches cannot hold at once.
        if self.backend != "cpu" and batch == 1:
            self.assertGreater(usage["mailbox_misses"], 0)


@harness.on_each_backend
@harness.for_each(BATCHES)
class SameBits(Runs):
    def check_for_every_cache_size(self, way):
        for name in ["hy-v3", "quant-mixed"]:
            model, batch = self.model(name), BATCHES[way]
            want, usage = self.forced(model, batch)
            self.assertEqual(usage["host_evictions"] + usage["vram_evictions"], 0)
            for share, streams in [(0, True), (0.1, True), (0.13, True), (0.2, False)]:
                got, usage = self.forced(model, batch, env=caches(share * size_gib(model)))
                # Two caches of the last size may hold every expert, and then fill ahead of use.
                if streams:
                    self.assert_streamed(usage, batch)
                np.testing.assert_array_equal(got, want, f"{name}, cache share {share}")

    def check_for_every_way_of_reading(self, way):
        model, batch = self.model("split"), BATCHES[way]
        want, _ = self.forced(model, batch)
        for io, depth in [("uring", 1), ("uring", 64), ("pread", 4), ("buffered", 4)]:
            got, usage = self.forced(model, batch, "--io", io, "--qd", depth, env=caches(0))
            self.assert_streamed(usage, batch)
            np.testing.assert_array_equal(got, want, f"{io} at depth {depth}")

    def check_with_a_cold_or_warm_census(self, way):
        model, batch = self.model("qwen3moe"), BATCHES[way]
        small = caches(0.2 * size_gib(model))
        cold, _ = self.forced(model, batch, env=small, warm=True)
        self.assertTrue(model.with_name(f"{model.name}.warm").exists())
        warm, usage = self.forced(model, batch, env=small, warm=True)
        self.assert_streamed(usage, batch)
        np.testing.assert_array_equal(warm, cold)

    def check_for_any_number_of_threads(self, way):
        model, batch = self.model("quant-q4_K"), BATCHES[way]
        one, _ = self.forced(model, batch, "--threads", 1, env=caches(0))
        three, _ = self.forced(model, batch, "--threads", 3, env=caches(0))
        np.testing.assert_array_equal(three, one)


@harness.on_each_backend
class Decoding(Runs):
    def test_look_ahead_changes_no_bit(self):
        model = self.model("qwen3moe")
        small = caches(0.15 * size_gib(model))
        want, usage = self.forced(model, 1, "--no-prefetch", env=small)
        self.assertEqual(usage["guesses"], 0)
        for depth in [1, 2]:
            got, usage = self.forced(model, 1, "--prefetch-depth", depth, env=small)
            self.assertGreater(usage["right_guesses"], 0)
            np.testing.assert_array_equal(got, want)

    def test_nothing_is_guessed_when_every_expert_fits(self):
        self.assertEqual(self.forced(self.model("qwen3moe"), 1)[1]["guesses"], 0)

    def test_a_read_that_stalls_past_the_time_out_changes_no_bit(self):
        model = self.model("qwen3moe")
        want, _ = self.forced(model, 1)
        stalling = ["--no-prefetch", "--disk-faults", "stall=60:1500"]
        got, usage = self.forced(model, 1, *stalling, env=caches(0))
        self.assertGreater(usage["disk_busy_ns"], 1.4e9)
        if self.backend != "cpu":
            self.assertGreater(usage["mailbox_timeouts"], 0)
        np.testing.assert_array_equal(got, want)

    def test_a_row_is_the_same_among_up_to_sixteen(self):
        model = self.model("quant-mixed")
        np.testing.assert_array_equal(self.forced(model, 16)[0], self.forced(model, 1)[0])


@harness.on_cuda
class Mailbox(Runs):
    def test_a_step_that_is_declined_reads_nothing_twice(self):
        model = self.model("hy-v3")
        _, usage = self.forced(model, 5, "--no-prefetch", env=caches(0.1 * size_gib(model)))
        # Without look-ahead, every read is of one of a lookup's three matrices.
        self.assertGreater(usage["disk_hits"], 0)
        self.assertEqual(usage["disk_reads"], 3 * usage["disk_hits"])

    def test_the_profile_of_a_declined_step_has_no_time_from_a_missing_stamp(self):
        model = self.model("quant-q4_K")
        run = ["-m", model, "--tokens", harness.token_list(TOKENS[:8]), "-n", 1, "--profile"]
        profile = self.pulsar(*run, env=caches(0)).stderr
        microseconds = float(re.search(r"expert products +([\d.]+)", profile)[1])
        self.assertLess(microseconds, harness.HANG_SECONDS * 1e6)

    def test_several_rows_share_their_misses_between_the_bus_and_the_lane(self):
        model = self.model("quant-q4_K")
        want, _ = self.forced(model, 4)
        got, usage = self.forced(model, 4, "--dev-cache-gb", 0, "--cpu", 1)
        self.assertGreater(usage["lane_experts"], 0)
        self.assertGreater(usage["mailbox_misses"], usage["lane_experts"])
        np.testing.assert_array_equal(got, want)

    def test_the_lane_leaves_the_first_expert_in_vram(self):
        model = self.model("quant-mixed")
        want, _ = self.forced(model, 1)
        for share in [0.15, 0.3]:
            lane = ["--dev-cache-gb", share * size_gib(model), "--cpu", 1]
            got, usage = self.forced(model, 1, *lane)
            self.assertGreater(min(usage["lane_experts"], usage["vram_hits"]), 0)
            np.testing.assert_array_equal(got, want)


@harness.on_hardware
class Consistency(harness.TestCase):
    def test_decode_and_prefill_agree_exactly_with_a_batch_of_one(self):
        for name in ["llama", "granitemoe", "hy_v3", "quant-iq2_xxs"]:
            run = ["-m", self.model(name), "--tokens", "5,6,7", "--decode-consistency", 24]
            for variable in ["PULSAR_BATCH", "PULSAR_NO_DEEP_BATCH"]:
                done = self.pulsar(*run, env={variable: 1, **caches(0)})
                self.assertEqual(done.stdout, "max logit difference 0\n", name)
