"""Where experts stream, a prompt of many chunks reads each of them once, and no bit changes."""

import json

import harness
import serving
import test_drafters
from test_company import TEXT, Company, ask, noise
from test_devices import ATTENTION, Runs

BATCH = 17
NO_CACHES = ["--cache-gb", 0, "--dev-cache-gb", 0, "--no-warm"]
# Every kind of state, and of value that outlives a layer. `quant-mixed` has experts of three sizes.
KINDS = """qwen3moe gemma4 inkling qwen35moe qwen4exp glm-dsa deepseek4 kimi-k3 minimax-m3
    quant-mixed""".split()
KINDS += ["inkling2_loop", "deepseek41", "nemotron_h_moe", "mistral4"]


class Prompts(harness.TestCase):
    def model(self, name):
        """GLM gets experts in more layers, so that its indexer's picks are carried."""
        return self.altered(name, dense_layers=1) if name == "glm-dsa" else super().model(name)

    def next_logits(self, model, tokens, *arguments, batch=BATCH, env=None):
        """The logits after a prompt, and the bytes of experts that were read."""
        dump = self.scratch / "logits.json"
        prompt = ["--tokens", harness.token_list(noise(tokens, 0)), "--dump-logits", dump]
        sizes = ["--ctx", 256, "--batch", batch, "--threads", 1]
        result = self.json("-m", model, *prompt, *sizes, *arguments, env=env)
        return json.loads(dump.read_text()), result["usage"]["disk_read_bytes"]

    def assert_read_once(self, model, chunks, env=None):
        tokens = chunks * BATCH
        want, once = self.next_logits(model, tokens, *NO_CACHES, batch=tokens, env=env)
        got, read = self.next_logits(model, tokens, *NO_CACHES, env=env)
        self.assertEqual(got, want)
        # A looped model reads less, since a stretch has room to keep experts for the next pass.
        (self.assertLess if "loop" in model.name else self.assertEqual)(read, once)


@harness.on_each_backend
@harness.for_each(KINDS)
class Kinds(Prompts):
    def check_a_prompt_of_many_chunks_reads_as_much_as_in_one(self, name):
        self.assert_read_once(self.model(name), 2 if self.backend == "emulated" else 4)

    def check_chunks_that_are_computed_as_decode_make_a_stretch_too(self, name):
        model, small = self.model(name), ["--no-prefetch", *NO_CACHES]
        tokens = 20 if self.backend == "emulated" else 64
        want, each = self.next_logits(model, tokens, *small, "--stretch", 0, batch=tokens // 4)
        got, once = self.next_logits(model, tokens, *small, batch=tokens // 4)
        self.assertEqual(got, want)
        self.assertLess(once, 0.6 * each)


@harness.on_cuda
@harness.for_each(["glm-dsa", "kimi-k3"])
class Devices(Prompts, Runs):
    def check_attention_on_a_second_device(self, name):
        self.assert_read_once(self.model(name), 2, self.devices(1, 1) | ATTENTION)


@harness.on_each_backend
class Sizes(Prompts):
    def tiny(self, layers):
        sizes = {"width": 64, "expert_width": 64, "heads": 1, "kv_heads": 1, "head_dim": 64}
        return self.altered("qwen3moe", layers=layers, experts=8, **sizes)

    def test_a_prompt_is_read_for_once_in_each_stretch(self):
        model = self.tiny(3)
        want, whole = self.next_logits(model, 4 * BATCH, *NO_CACHES)
        for stretch, sweeps in (2 * BATCH, 2), (0, 4):
            got, read = self.next_logits(model, 4 * BATCH, *NO_CACHES, "--stretch", stretch)
            self.assertEqual(got, want)
            self.assertTrue(0.7 * sweeps < read / whole <= sweeps, (read, whole))

    def test_a_model_of_one_layer(self):
        self.assert_read_once(self.tiny(1), 3)

    def test_reading_the_next_layer_ahead_wastes_little(self):
        model = self.tiny(8)
        caches = ["--cache-gb", model.stat().st_size / 2**30 / 2, *NO_CACHES[2:]]
        want, once = self.next_logits(model, 3 * BATCH, *caches, batch=3 * BATCH)
        got, read = self.next_logits(model, 3 * BATCH, *caches)
        self.assertEqual(got, want)
        self.assertLess(read, 1.15 * once)


class Planned(harness.TestCase):
    def test_the_forecast_of_a_long_prompt_counts_its_sweeps(self):
        model = self.scratch / "hy3.gguf"
        self.pulsar("synth", "hy3", "--sparse", "-o", model)
        plan = ["plan", "-m", model, "--vram", 12, "--ram", 10, "--disk", 0.3, "--ctx", 16384]
        whole, chunked = self.json(*plan), self.json(*plan, "--stretch", 0)
        self.assertEqual((whole["stretch"], chunked["stretch"]), (16384, 0))
        self.assertLessEqual(whole["memory"]["total_bytes"], chunked["memory"]["total_bytes"])
        gains = [
            it["long_prefill_tokens_per_s"] / it["prefill_tokens_per_s"] for it in (whole, chunked)
        ]
        self.assertTrue(gains[0] > 3 and gains[1] <= 1, gains)

    def test_the_forecast_reads_a_looped_layer_for_each_of_its_passes(self):
        model = self.scratch / "mini.gguf"
        self.pulsar("synth", "inkling2-mini", "--sparse", "-o", model)
        machine = ["--vram", 80, "--ram", 64, "--disk", 0.1, "--dev-cache-gb", 0, "--cache-gb", 1]
        plan = self.json("plan", model, *machine)
        read_bytes = 0.1e9 * plan["prefill_tokens"] / plan["prefill_tokens_per_s"]
        # Half of its layers run three times.
        self.assertAlmostEqual(read_bytes / (plan["expert_bytes"] - 2**30), 2, delta=0.1)


@harness.on_hardware
class Served(Company, test_drafters.Drafting):
    def test_with_company_drafters_and_checkpoints(self):
        model, sizes = self.model("qwen35moe-fused"), ["--ctx", 256, "--batch", 24]
        prompts = [noise(100, 1), noise(5, 2), noise(60, 3)]
        edits = [prompts[0][:96] + noise(4, 4), prompts[0][:50] + noise(4, 5)]
        want = self.alone(model, prompts + edits, 4, *sizes)
        for drafting in [], ["--mtp"], ["--dflash", self.dflash()[0]]:
            server = self.serve(model, 3, *sizes, *NO_CACHES, *drafting)
            self.assertEqual(ask(server, prompts, 4), want[:3])
            self.assertEqual([ask(server, prompt, 4)[0] for prompt in edits], want[3:])
            self.assertGreaterEqual(server.json("/stats")["totals"]["cached_tokens"], 92 + 48)
            server.stop()

    def test_a_drafter_gets_the_hidden_states_of_every_layer(self):
        model, dump = self.model("qwen35moe-fused"), self.scratch / "drafts.json"
        prompt = ["--tokens", harness.token_list(noise(3 * BATCH, 0)), "--batch", BATCH]
        drafts = []
        for caches in [], NO_CACHES:
            drafting = ["--dflash", self.dflash()[0], "--dump-drafts", dump]
            self.pulsar("-m", model, *prompt, *drafting, *caches)
            drafts.append(dump.read_text())
        self.assertEqual(*drafts)

    def test_every_row_of_a_scored_prompt_has_its_bits(self):
        model, sizes = self.model("qwen3moe"), ["--ctx", 256, "--batch", BATCH]
        scores = [
            ask(self.serve(model, 1, *sizes, *caches), noise(60, 1), 1, echo=True)
            for caches in ([], NO_CACHES)
        ]
        self.assertEqual(*scores)

    def test_a_retry_goes_on_where_a_cancelled_prompt_stopped(self):
        model, sizes = self.model("qwen35moe"), ["--ctx", 512, "--batch", 32]
        prompt = noise(320, 1)
        want = self.alone(model, [prompt], 2, *sizes)
        server = self.serve(model, 1, *sizes, *NO_CACHES, "--disk-faults", "slow=20")
        request = {"prompt": prompt, "seed": 7, "stream": True}
        connection = server.send(TEXT, request)
        serving.wait_for(lambda: server.json("/stats")["totals"]["prompt_tokens"] > 0)
        connection.close()
        server.wait_until(running=0)
        done = server.json("/stats")["totals"]["prompt_tokens"]
        self.assertEqual(ask(server, prompt, 2), want)
        self.assertGreaterEqual(server.json("/stats")["totals"]["cached_tokens"], min(done, 312))
