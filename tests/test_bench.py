"""`bench` reports what really happened, and `plan` needs only a header."""

import os

import harness

SHORT = ["-p", 32, "-n", 12, "--warm-up", 4, "-r", 2]
SMALLEST = {"PULSAR_CACHE_GB": 0, "PULSAR_DEV_CACHE_GB": 0}


@harness.on_hardware
class Bench(harness.TestCase):
    def test_its_bytes_are_those_that_the_plan_counts(self):
        model = self.model("qwen3moe")
        result = self.json("bench", "-m", model, *SHORT, "--depth", 20, env=SMALLEST)
        planned = self.json("plan", "-m", model, env=SMALLEST)["bytes_per_token"]
        decode = result["decode"]
        measured = decode["bytes_per_token"]
        experts = [
            sum(side[tier] for tier in ("vram", "ram", "disk")) for side in (measured, planned)
        ]
        self.assertAlmostEqual(*experts, delta=3)
        kv_row_bytes = 3 * 2 * 256 * 2
        self.assertEqual(measured["dense"], planned["dense"] + (20 + 6) * kv_row_bytes)
        self.assertGreater(measured["disk"], 0)
        self.assertGreaterEqual(decode["usage"]["disk_read_bytes"], 12 * measured["disk"])
        self.assertAlmostEqual(sum(decode["hit_rates"].values()), 1)
        self.assertIn(decode["tokens_per_s"], decode["runs_tokens_per_s"])
        self.assertEqual([result[test]["tokens"] for test in ("prefill", "append")], [32, 16])

    def test_streams_decode_together_and_share_the_dense_weights(self):
        model = self.model("qwen3moe")
        one, three = (
            self.json("bench", model, *SHORT, "-p", 0, "--parallel", n)["decode"] for n in (1, 3)
        )
        self.assertEqual([three["streams"], three["tokens"]], [3, 36])
        lookups = [sum(run["usage"][f"{t}_hits"] for t in run["hit_rates"]) for run in (one, three)]
        self.assertTrue(lookups[0] < lookups[1] <= 3 * lookups[0], lookups)
        self.assertLess(three["bytes_per_token"]["dense"], one["bytes_per_token"]["dense"] / 2)

    def test_it_starts_warm_and_leaves_no_census(self):
        model = self.model("qwen3moe")
        text = self.pulsar("bench", model, *SHORT).stdout
        self.assertRegex(
            text, r"(?s)prefill 32.*decode 12.* 0% disk.*limits.*decode steps.*hottest 4%"
        )
        self.assertEqual(list(model.parent.iterdir()), [model])


class Verify(harness.TestCase):
    def test_a_round_of_speculation_is_given_in_decode_steps(self):
        model = self.altered("qwen35", layers=1)
        result = self.json("bench", model, *SHORT, "-p", 0, "-r", 1, "--verify", 3)
        steps = 3 * result["decode"]["tokens_per_s"] / result["verify"]["tokens_per_s"]
        self.assertAlmostEqual(result["verify_decode_steps"], steps)


class Replay(harness.TestCase):
    def test_the_last_line_is_the_hit_rate(self):
        trace = self.scratch / "routes.trace"
        trace.write_text("# layers=2 experts=4\n" + "0,1 2,3\n" * 40)
        for share, line in [(0.5, "hit rate 100.0%"), (0, "hit rate 0.0%")]:
            done = self.pulsar("bench", "--replay", trace, "--cache-share", share)
            self.assertEqual(done.stdout.splitlines()[-1], line)
        self.assertIn("--cache-share", self.refusal("bench", "--replay", trace, status=2))


@harness.on_hardware
class Plan(harness.TestCase):
    def sizes(self, model):
        plan = self.json("plan", "-m", model, env=SMALLEST)
        self.assertGreater(plan["decode_tokens_per_s"], 0)
        return plan["expert_bytes"], plan["memory"]["total_bytes"], plan["bytes_per_token"]

    def test_it_is_the_same_for_a_file_that_is_still_downloading(self):
        model = self.model("hy_v3")
        whole = self.sizes(model)
        os.truncate(model, 30_000)
        self.assertEqual(self.sizes(model), whole)

    def test_layers_in_a_missing_shard_are_taken_to_be_like_the_others(self):
        model = self.altered("split", layers=5)
        expert_bytes, *_ = self.sizes(model)
        max(model.parent.iterdir()).unlink()
        self.assertEqual(self.sizes(model)[0], expert_bytes)
