"""Weights borrow the memory that lies idle, and give it back, with no bit changed."""

import harness
import serving
from test_company import Company, ask, noise
from test_devices import Runs, cap_for

SIZES = ["--ctx", 4096, "--batch", 128, "--no-warm"]
NARROW = {"width": 64, "heads": 1, "kv_heads": 1, "head_dim": 64}


class Idle(Company, Runs):
    def short_of(self, model, weight_bytes, *sizes):
        """Settings for a card that lacks so much for one request."""
        run = ["-m", model, "--tokens", 1, "-n", 1, *sizes]
        (whole,) = self.json(*run, env=self.devices(1))["devices"]
        return self.devices(cap_for(whole["used_bytes"] - 2**30 / 32 - weight_bytes))


@harness.on_cuda
class Pages(Idle):
    def setUp(self):
        # A page takes 64 KiB, and the three large matrices 16 KiB each.
        self.gguf = self.altered("qwen3", layers=1, ffn_width=128, **NARROW)

    def uploaded(self, prompt, tokens, *sizes, short=40_000):
        """What decode copies to the card for each token, and the tokens."""
        env = self.short_of(self.gguf, short, *sizes)
        run = ["-m", self.gguf, "--tokens", harness.token_list(prompt), "--temp", 0, *sizes]
        few, all = (self.json(*run, "--ignore-eos", "-n", n, env=env) for n in (2, tokens))
        self.assertEqual(all["tokens"], self.json(*run, "--ignore-eos", "-n", tokens)["tokens"])
        return all["usage"]["dense_upload_bytes"] - few["usage"]["dense_upload_bytes"]

    def test_an_empty_context_and_a_finished_prefill_cost_decode_nothing(self):
        self.assertGreater(self.uploaded(noise(3, 0), 6, "--ctx", 256, "--batch", 1), 0)
        self.assertEqual(self.uploaded(noise(3, 0), 6, "--ctx", 4096, "--batch", 1), 0)
        self.assertEqual(self.uploaded(noise(20, 0), 6, "--ctx", 256, "--batch", 256), 0)

    def test_a_head_that_no_idle_memory_could_hold_stays_on_the_card(self):
        self.gguf = self.altered("qwen3", layers=1, ffn_width=128, **NARROW | {"width": 128})
        head_bytes, sizes = 320 * 128 * 2, ["--ctx", 512, "--batch", 1]
        self.assertLess(self.uploaded(noise(3, 0), 3, *sizes, short=10_000), head_bytes)

    def test_a_reply_that_grows_into_borrowed_pages_takes_them_back(self):
        self.assertGreater(self.uploaded(noise(250, 0), 12, "--ctx", 512, "--batch", 16), 0)


@harness.on_cuda
class Served(Idle):
    def test_slots_are_borrowed_too_and_idle_conversations_give_them_back(self):
        heads = {"key_heads": 1, "value_heads": 1}
        model = self.altered("qwen35", layers=2, attention_interval=2, **NARROW, **heads)
        prompts = [noise(count, count) for count in (20, 2, 5)]
        want = self.alone(model, prompts, 3, *SIZES)
        env = self.short_of(model, 100_000, *SIZES)
        server = serving.Server(self, model, "-t", 1, "--parallel", 3, *SIZES, env=env)
        self.assertEqual(server.json("/stats")["parallel"], 3)
        self.assertEqual(ask(server, prompts, 3), want)
        self.assertEqual([ask(server, prompt, 3)[0] for prompt in prompts], want)
        self.assertGreater(server.json("/stats")["totals"]["cached_tokens"], 0)


@harness.on_cuda
class Experts(Idle):
    def test_free_pages_cache_experts(self):
        # The experts take 768 KiB, and the card has room for none but in its 16 pages of 64 KiB.
        model = self.altered("qwen3moe", layers=1, experts=32, expert_width=64, **NARROW)
        sizes = ["--ctx", 4096, "--batch", 1, "--no-warm", "--cpu", 0]
        env = self.short_of(model, 0, *sizes, "--dev-cache-gb", 0)
        run = ["-m", model, "--tokens", harness.token_list(noise(8, 0)), "-n", 8, "--temp", 0]
        got, capped = (
            self.json(*run, *sizes, *more, env=env) for more in [[], ["--dev-cache-gb", 0]]
        )
        self.assertEqual(got["tokens"], capped["tokens"])
        self.assertGreater(got["usage"]["vram_hits"], capped["usage"]["vram_hits"])


@harness.on_cuda
class Warming(Idle):
    def test_a_pause_saves_the_census_though_the_disk_is_still_loading_experts(self):
        model = self.altered("quant-q8_0", experts=128, layers=1)
        sizes = ["-t", 1, "--ctx", 64, "--batch", 17, "--parallel", 1, "--dev-cache-gb", 0.01]
        server = serving.Server(self, model, *sizes, "--disk-faults", "rate=1", env=self.devices(1))
        ask(server, [3, 4], 1)
        serving.wait_for(lambda: list(model.parent.glob("*.warm")))
        self.assertIn("d", server.json("/stats/experts")["layers"][0]["tiers"])
