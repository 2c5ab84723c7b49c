"""`pulsar plan --parallel` makes room for many requests, and changes nothing for one."""

import harness

CPU = ["--gpu", "off", "--threads", 1]


class Parallel(harness.TestCase):
    def plan(self, model, *arguments):
        return self.json("plan", "-m", model, *CPU, *arguments)

    def test_slots_and_pages_are_added_and_the_rest_stays(self):
        model = self.model("qwen3moe")
        one, many = (self.plan(model, "--ctx", 1024, "--parallel", count) for count in (1, 24))
        self.assertEqual((one["parallel"], one["pages"]), (1, 4))
        self.assertEqual((many["parallel"], many["pages"], many["borrowed_bytes"]), (24, 96, 0))
        self.assertEqual(many["memory"]["kv_cache_bytes"], 24 * one["memory"]["kv_cache_bytes"])
        for key in ("context", "batch", "streams", "bytes_per_token"):
            self.assertEqual(many[key], one[key], key)

    def test_the_text_gives_the_pool_and_the_total_rate(self):
        text = self.pulsar("plan", "-m", self.model("qwen3moe"), *CPU, "--parallel", 4).stdout
        self.assertRegex(text, r"has 4 slots, and \d+ pages of 256 tokens")
        self.assertRegex(text, r"With 4 requests at once, expect about [\d.]+ tok/s in all")
