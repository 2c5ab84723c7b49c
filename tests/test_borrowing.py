"""Pages and slots that borrow from a card's expert cache change no bit."""

import harness
import serving
from test_company import Company, ask, noise
from test_devices import ATTENTION, Runs, cap_for
from test_placement import size_gib

BATCH = 17
SIZES = ["--ctx", 64, "--batch", BATCH, "--no-warm", "--tiers", "off"]


@harness.on_cuda
class Borrowed(Company, Runs):
    def setUp(self):
        """A recurrent layer and one of attention, with far more bytes of experts than of state."""
        widths = {"width": 64, "expert_width": 64, "shared_width": 64, "head_dim": 64}
        heads = {"heads": 1, "kv_heads": 1, "key_heads": 1, "value_heads": 1}
        counts = {"layers": 2, "attention_interval": 2, "experts": 32}
        self.gguf = self.altered("qwen35moe", **widths, **heads, **counts)

    def cap(self, spare, env):
        """For the main device: what one request needs, and `spare` times the model's size."""
        used_bytes = self.placed(self.gguf, (BATCH, [1]), env)[0]["used_bytes"]
        return cap_for(used_bytes - 2**30 / 32) + spare * size_gib(self.gguf)

    def start(self, parallel, env):
        return serving.Server(self, self.gguf, "-t", 1, "--parallel", parallel, *SIZES, env=env)

    def assert_same_bits(self, env):
        """The cache has all the memory that is left, so each request but one borrows."""
        prompts = [noise(count, count) for count in (17, 2, 5)]
        want = self.alone(self.gguf, prompts, 3, *SIZES)
        server = self.start(3, env)
        self.assertEqual(server.json("/stats")["parallel"], 3)
        # The first fills the cache, and the last has it back.
        self.assertEqual(ask(server, prompts[0], 3), want[:1])
        self.assertEqual(ask(server, prompts, 3, cache_prompt=False), want)
        self.assertEqual(ask(server, prompts[2], 3), want[2:])
        self.assertGreater(server.json("/stats")["experts"]["mailbox_misses"], 0)

    def test_on_one_device(self):
        self.assert_same_bits(self.devices(self.cap(-0.1, self.devices(1))))

    def test_the_experts_that_a_loan_displaced_come_back_unasked(self):
        server = self.start(3, self.devices(self.cap(-0.1, self.devices(1))))

        def in_vram():
            return sum(it["tiers"].count("v") for it in server.json("/stats/experts")["layers"])

        ask(server, noise(17, 0), 3)
        full = in_vram()
        ask(server, [noise(2, seed) for seed in range(3)], 1, cache_prompt=False)
        # The loan takes a quarter. A few of those return meanwhile, in the place of others.
        serving.wait_for(lambda: in_vram() > 0.85 * full)
        self.assertGreater(full, 32)

    def test_with_attention_on_a_second_device(self):
        cap = self.cap(-0.1, self.devices(1, 1) | ATTENTION)
        self.assert_same_bits(self.devices(cap, 1) | ATTENTION)

    def test_a_resident_model_lends_nothing_and_says_that_fewer_requests_fit(self):
        server = self.start(64, self.devices(self.cap(0.1, self.devices(1))))
        slots = server.json("/stats")["parallel"]
        self.assertIn(f"memory allows --parallel {slots}, not 64", server.log())
