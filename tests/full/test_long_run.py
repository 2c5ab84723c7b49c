"""Memory stays within the plan, however long a run is."""

import harness

CONTEXT = 10_752


class LongRun(harness.TestCase):
    def test_a_long_reply_and_a_full_prompt_add_only_their_state(self):
        model = self.altered("qwen3moe", layers=2)
        run = ["-m", model, "--ctx", CONTEXT, "--cache-gb", 0, "--ignore-eos"]

        def memory(prompt, generated):
            tokens = harness.token_list(index % 300 for index in range(prompt))
            result = self.json(*run, "--tokens", tokens, "-n", generated)
            self.assertEqual(len(result["tokens"]), generated)
            return result["memory"]

        short = memory(600, 20)["peak_rss_bytes"]
        for long in [memory(600, 10_000), memory(CONTEXT - 1, 1)]:
            self.assertLess(long["peak_rss_bytes"], long["total_bytes"])
            self.assertLess(long["peak_rss_bytes"] - short, long["kv_cache_bytes"] + (8 << 20))
