"""Dense weights that do not fit in VRAM, and RAM that cannot be pinned, change no bit."""

from dataclasses import replace

import numpy as np

import harness
import serving
from conformance import formats
from conformance.gguf_writer import write_model
from test_company import ask
from test_devices import APPENDING, DECODING, NO_CACHES, PREFILLING, Runs, cap_for
from test_placement import TOKENS, size_gib

MIB = 1 / 1024


class Overflowing(Runs):
    def stored_as(self, name, stored, **recipe):
        case, _ = harness.conformance_case(name)
        weights = replace(case.recipe, **recipe).build(name, {"*": stored})
        paths = case.paths(self.scratch)
        write_model(paths, weights.metadata, weights.tensors)
        return paths[0]

    def short_of(self, model, way, share, env):
        """Settings for a card that lacks room for this share of the dense weights."""
        (whole,) = self.placed(model, way, self.devices(1) | env)
        expert_bytes = self.json("plan", model, "--vram", 8)["expert_bytes"]
        needed = whole["used_bytes"] - 2**30 / 32 - share * (size_gib(model) * 2**30 - expert_bytes)
        return self.devices(cap_for(needed)) | env

    def overflow(self, model, way, share, *arguments, env=None):
        """Compares with a roomy card, and returns the counters."""
        env = env or {}
        got, result = self.forced(model, way, *arguments, env=self.short_of(model, way, share, env))
        roomy = {k: v for k, v in env.items() if k.endswith("SMS")} | self.devices(1)
        np.testing.assert_array_equal(got, self.forced(model, way, env=roomy)[0])
        return result["usage"]

    def assert_shared(self, usage):
        self.assertGreater(min(usage["dense_lane_bytes"], usage["dense_upload_bytes"]), 0)


@harness.on_cuda
@harness.for_each(["qwen35", "glm-dsa", "gemma4"])
class Families(Overflowing):
    def check_split_their_rows_between_the_lane_and_the_bus(self, name):
        model = self.stored_as(name, formats.Q8_0)
        for way in [APPENDING, PREFILLING]:
            self.assert_shared(self.overflow(model, way, 0.6, "--cpu", 1, env=NO_CACHES))


@harness.on_cuda
class Dense(Overflowing):
    def test_the_lane_sums_in_as_many_strands_as_the_card(self):
        # A large card sums these rows in 16 and 32 strands, and the last chunk of each is short.
        model = self.stored_as("qwen2", formats.Q8_0, layers=1, ffn_width=1376)
        large = {"PULSAR_EMULATOR_SMS": 132}
        for way in [DECODING, (7, TOKENS[:7])]:
            self.assert_shared(
                self.overflow(model, way, 0.1, "--cpu", 1, "--threads", 3, env=large)
            )

    def test_the_split_needs_no_setting(self):
        model = self.stored_as("qwen3", formats.Q4_K, ffn_width=768)
        self.assert_shared(self.overflow(model, (1, TOKENS[:8]), 0.4))

    def test_without_the_lane_all_rows_cross_the_bus(self):
        model = self.stored_as("qwen3", formats.Q8_0)
        usage = self.overflow(model, DECODING, 0.4, "--cpu", 0, "--profile")
        self.assertEqual(usage["dense_lane_bytes"], 0)

    def test_a_head_of_floats_crosses_in_pieces(self):
        # Every other matrix is far smaller, and so is the ring that they pass through.
        narrow = {"heads": 1, "kv_heads": 1, "ffn_width": 32, "tied": False}
        model = self.stored_as("llama", formats.BF16, layers=1, **narrow)
        usage = self.overflow(model, DECODING, 0.3)
        self.assertGreaterEqual(usage["dense_upload_bytes"], 4 * 320 * 256 * 2)

    def test_launches_that_the_watchdog_cuts_change_no_bit_and_bring_nothing_over_again(self):
        model = self.stored_as("qwen3", formats.Q8_0, layers=1)
        for way in [APPENDING, PREFILLING]:
            limits = [["--launch-ms", time, "--cpu", 1] for time in (1e6, 1e-6)]
            whole, cut = (self.overflow(model, way, 0.4, *limit) for limit in limits)
            self.assertEqual(whole["dense_upload_bytes"], cut["dense_upload_bytes"])

    def test_a_chunk_brings_each_matrix_over_once(self):
        model, way = self.stored_as("qwen3", formats.Q8_0), (17, TOKENS[:17])
        one = self.overflow(model, way, 0.3)["dense_upload_bytes"]
        self.assertGreater(one, 0.3 * size_gib(model) * 2**30)
        self.assertLess(one, 0.7 * size_gib(model) * 2**30)

    def test_a_prompt_that_goes_layer_by_layer_brings_nothing_over_in_vain(self):
        model = self.model("quant-q8_0")
        env = self.short_of(model, PREFILLING, 0.4, NO_CACHES)
        run = ["-m", model, "--tokens", harness.token_list(range(34)), "-n", 1, "--cpu", 0]
        run += ["--ctx", 64, "--batch", 17, "--no-warm"]
        by_layer, by_chunk = (self.json(*run, *more, env=env) for more in [[], ["--stretch", 0]])
        self.assertLess(by_layer["usage"]["disk_bytes"], by_chunk["usage"]["disk_bytes"])
        self.assertEqual(by_layer["tokens"], by_chunk["tokens"])
        uploads = [result["usage"]["dense_upload_bytes"] for result in [by_layer, by_chunk]]
        self.assertTrue(0 < uploads[0] <= uploads[1], uploads)

    def test_a_step_that_halts_goes_on_from_where_it_was(self):
        model, stalling = (
            self.model("quant-q8_0"),
            ["--disk-faults", "stall=20:600", "--no-prefetch"],
        )
        usage = self.overflow(model, DECODING, 0.4, *stalling, "--cpu", 1, env=NO_CACHES)
        self.assertGreater(min(usage["mailbox_timeouts"], usage["dense_lane_bytes"]), 0)
        self.assert_shared(self.overflow(model, DECODING, 0.4, "--no-mailbox", env=NO_CACHES))


class Planned(harness.TestCase):
    def test_a_context_that_leaves_no_room_for_the_usual_chunk_gets_half_of_it(self):
        model = self.scratch / "dense.gguf"
        self.pulsar("synth", "qwen35", "--sparse", "-o", model)
        plan = ["plan", model, "--vram", 6, "--ram", 64, "--ctx"]
        self.assertEqual([self.json(*plan, ctx)["batch"] for ctx in (8192, 81920)], [2048, 1024])


@harness.on_cuda
class LittlePinned(Overflowing):
    def ceiling(self, mib):
        """The emulator's driver refuses by itself, as that of WSL2 does."""
        name = "PULSAR_EMULATOR_PINNED_GB" if self.backend == "emulated" else "PULSAR_PIN_GB"
        return {name: mib * MIB}

    def test_dense_weights_are_staged_or_left_to_the_lane(self):
        model = self.stored_as("qwen3", formats.Q8_0, layers=6)
        for way, lane in [(PREFILLING, 1), (DECODING, 0)]:
            usage = self.overflow(model, way, 0.7, "--cpu", lane, env=self.ceiling(2))
            self.assertGreater(usage["dense_upload_bytes"], 2 << 20)

    def test_experts_keep_the_mailbox_and_the_lane(self):
        model = self.model("quant-q8_0")
        env = self.devices(1) | self.ceiling(3) | {"PULSAR_DEV_CACHE_GB": 0.2 * size_gib(model)}
        for way in [(1, TOKENS[:12]), PREFILLING]:
            usage = self.assert_same(model, way, ["main"], "--cpu", 1, env=env)
            self.assertGreater(min(usage["lane_experts"], usage["staged_experts"]), 0)

    def test_an_evicted_expert_returns_to_ram_through_the_staging_buffer(self):
        model = self.model("quant-q8_0")
        caches = {"PULSAR_DEV_CACHE_GB": 0.2 * size_gib(model)}
        caches["PULSAR_CACHE_GB"] = 0.4 * size_gib(model)
        # Too little to pin a whole slot, even for the step before pieces are given back.
        env = self.devices(1) | self.ceiling(1.7) | caches
        usage = self.assert_same(model, (1, TOKENS), ["main"], "--cpu", 0, env=env)
        self.assertGreater(usage["write_backs"], 0)
        self.assertEqual(usage["staged_experts"], usage["mailbox_misses"])

    def test_the_lane_takes_what_is_read_from_disk_and_finds_no_room_to_be_staged(self):
        model, way = self.altered("quant-q8_0", experts=16, layers=1), (2, TOKENS[:8])
        env = self.devices(1) | self.ceiling(3.2) | {"PULSAR_DEV_CACHE_GB": 0}
        caches = ["--cache-gb", 0.4 * size_gib(model), "--no-prefetch"]
        usage = self.assert_same(model, way, ["main"], *caches, env=env)
        self.assertEqual(usage["mailbox_misses"], usage["disk_hits"] + usage["ram_hits"])
        self.assertGreater(usage["lane_experts"], 0)

    def test_an_idle_server_pins_its_cache_and_fills_vram_before_the_first_request(self):
        model, prompt = self.model("quant-q8_0"), [list(TOKENS[:12])]
        env = self.devices(1) | {"PULSAR_DEV_CACHE_GB": 0.2 * size_gib(model)}
        sizes = ["-t", 1, "--ctx", 64, "--batch", 17, "--parallel", 1, "--no-warm"]
        limited = serving.Server(self, model, *sizes, env=env | self.ceiling(3))
        serving.wait_for(lambda: "of the expert cache can be pinned" in limited.log())
        serving.wait_for(lambda: "v" in limited.json("/stats/experts")["layers"][0]["tiers"])
        roomy = serving.Server(self, model, *sizes, env=self.devices(1))
        self.assertEqual(ask(limited, prompt, 3), ask(roomy, prompt, 3))

    def test_resident_experts_load_through_what_can_be_pinned(self):
        self.assert_same(self.model("quant-q8_0"), DECODING, ["main"], env=self.ceiling(1))

    def test_a_chunk_whose_rows_cannot_be_pinned_is_halved(self):
        model = self.stored_as("qwen3", formats.Q8_0, layers=1)
        run = ["-m", model, "--tokens", harness.token_list(TOKENS), "-n", 2, "--ctx", 4096]
        done = self.pulsar(*run, "--batch", 4096, "--pin-gb", 3 * MIB)
        self.assertIn("chunks of 1024", done.stderr)
        self.assertEqual(done.stdout, self.pulsar(*run).stdout)
        plan = ["plan", model, "--ctx", 4096, "--batch", 4096, "--pin-gb", 3 * MIB]
        self.assertEqual(self.json(*plan, "--vram", 8)["batch"], 1024)

    def test_a_drafter_keeps_its_part_of_what_can_be_pinned(self):
        sizes = {"width": 4096, "heads": 1, "kv_heads": 1, "head_dim": 64, "ffn_width": 64}
        model = self.altered("qwen35", nextn=True, layers=1, attention_interval=1, **sizes)
        # A chunk's rows take 132 MiB.
        run = ["-m", model, "--tokens", 3, "-n", 1, "--ctx", 8448, "--batch", 8448]
        self.assertNotIn("chunks of", self.pulsar(*run, "--no-mtp", env=self.ceiling(270)).stderr)
        self.assertIn("chunks of 4224", self.pulsar(*run, "--mtp", env=self.ceiling(270)).stderr)

    def test_a_ceiling_below_the_least_need_is_one_error(self):
        run = ["-m", self.model("quant-q8_0"), "--tokens", 3, "--pin-gb", 0]
        self.assertIn("raise --pin-gb", self.refusal(*run))
