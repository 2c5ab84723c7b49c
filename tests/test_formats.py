"""The CPU's instruction sets, as a user meets them."""

import numpy as np

import harness


class InstructionSets(harness.TestCase):
    def test_scalar_products_give_the_same_logits_as_simd(self):
        model, tokens = self.model("quant-mixed"), range(1, 10)
        scalar = self.logits(model, tokens, env={"PULSAR_SIMD": "scalar"})
        np.testing.assert_array_equal(self.logits(model, tokens), scalar)

    def test_bench_times_each_format_at_the_allowed_levels(self):
        rows = self.json("bench", "--formats", "--simd", "scalar")["gb_per_second"]
        self.assertEqual(len({row["format"] for row in rows}), 24)
        for row in rows:
            self.assertGreater(row["scalar"], 0)
            self.assertNotIn("avx2", row)

    def test_an_unknown_level_is_refused_with_the_choices(self):
        self.assertIn("avx512", self.refusal("bench", "--formats", "--simd", "neon", status=2))
