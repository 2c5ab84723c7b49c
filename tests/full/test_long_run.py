"""Memory stays within the plan, however long a run is."""

import harness

CONTEXT, WIDTH = 10_752, 256


class LongRun(harness.TestCase):
    def test_a_long_reply_and_a_full_prompt_add_only_their_state(self):
        model = self.altered("qwen3moe", layers=2, width=WIDTH)
        run = ["-m", model, "--ctx", CONTEXT, "--cache-gb", 0, "--ignore-eos"]

        def memory(prompt, generated, *more):
            tokens = harness.token_list(index % 300 for index in range(prompt))
            result = self.json(*run, *more, "--tokens", tokens, "-n", generated)
            self.assertEqual(len(result["tokens"]), generated)
            return result["memory"]

        # In a stretch, each token of a prompt also carries its row from layer to layer.
        cases = [
            (600, 10_000, [], 0),
            (CONTEXT - 1, 1, ["--stretch", 0], 0),
            (CONTEXT - 1, 1, [], 4 * WIDTH * CONTEXT),
        ]
        for prompt, generated, more, carried_bytes in cases:
            short, long = memory(600, 20, *more), memory(prompt, generated, *more)
            self.assertLess(long["peak_rss_bytes"], long["total_bytes"])
            added_bytes = long["peak_rss_bytes"] - short["peak_rss_bytes"]
            self.assertLess(added_bytes, long["kv_cache_bytes"] + carried_bytes + (4 << 20))
