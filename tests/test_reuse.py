"""What is kept for reuse follows its worth."""

import serving
from test_company import TEXT, noise


class Worth(serving.TestCase):
    def setUp(self):
        self.server = self.serve("--parallel", 2, "--ctx", 512, "--reuse-gb", 0)
        self.pages = self.server.json("/stats")["pool_pages"]

    def cached(self, prompt, **fields):
        usage = self.server.json(TEXT, {"prompt": prompt, "max_tokens": 2, **fields})["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    def test_old_shared_prefixes_give_way_to_conversations_that_go_on(self):
        for seed in range(self.pages):
            self.cached(noise(260, seed), n=2)
        turns = [self.cached(noise(260, seed)) for seed in [100, 101] * 2]
        self.assertEqual(turns[2:], [259, 259])

    def test_a_shared_prefix_that_is_in_use_outlasts_what_follows_it(self):
        system = noise(256, 0)
        self.cached(system + noise(20, 1))
        for seed in range(2, 2 + self.pages):
            self.cached(noise(100, 100 + seed))
            self.assertGreaterEqual(self.cached(system + noise(20, seed)), 256)
