"""What DeepSeek-V4 has beyond its conformance case: rounding, hash routing and exact resumption."""

import shutil
from dataclasses import replace

import numpy as np

import harness
from deepseek4_reference import Reference

SMALL = {
    "layers": 3,
    "compress_ratios": (0, 4, 24),
    "width": 64,
    "heads": 2,
    "head_dim": 192,
    "query_rank": 32,
    "output_rank": 32,
    "index_heads": 8,
    "top_keys": 3,
    "expert_width": 32,
    "yarn": None,
}
TOKENS = [7 * i % 317 for i in range(75)]
TABLE = "blk.1.ffn_gate_tid2eid.weight"


class Small(harness.TestCase):
    def small(self, change=lambda _: None, **recipe):
        def keep(w):
            change(w)
            self.tensors = w.tensors

        return self.altered("deepseek4", keep, **SMALL | recipe)


def with_table(edit):
    def change(w):
        table = w.tensors[TABLE]
        ids = table.data.view("<i4").reshape(table.shape[::-1]).copy()
        edit(ids)
        w.tensors[TABLE] = replace(table, data=ids.ravel().view(np.uint8))

    return change


def distances(got, want):
    return np.linalg.norm(got - want, axis=1) / np.linalg.norm(want, axis=1)


@harness.on_each_backend
class Running(Small):
    def reference(self, rounding):
        recipe = replace(harness.conformance_case("deepseek4")[0].recipe, **SMALL)
        return Reference(recipe, self.tensors, rounding).logits(TOKENS)

    def in_f32(self, model, env=None):
        """Steps this short round no input, which would tip numbers into other fp8 codes."""
        return self.logits(model, TOKENS, "--kv", "f32", "--batch", 16, env=env)

    def test_keys_and_the_indexer_are_rounded_unless_that_is_turned_off(self):
        model = self.small()
        plain, rounded = self.reference(False), self.reference(True)
        self.assertGreater(np.median(distances(rounded, plain)), 0.01)
        self.assertLess(distances(self.in_f32(model), rounded).max(), 1e-3)
        self.assertLess(distances(self.in_f32(model, {"PULSAR_NO_QAT": 1}), plain).max(), 1e-3)

    def test_a_table_may_repeat_an_expert(self):
        model = self.small(with_table(lambda ids: np.copyto(ids[::2, -1], ids[::2, 0])))
        self.assertLess(distances(self.in_f32(model), self.reference(True)).max(), 1e-3)

    def test_a_row_is_the_same_among_up_to_sixteen(self):
        model = self.small()
        one, many = (self.logits(model, TOKENS, "--batch", batch) for batch in (1, 15))
        np.testing.assert_array_equal(many, one)

    def test_experts_of_hash_layers_are_known_from_the_start(self):
        def usage(*arguments):
            run = ["--tokens", "1", "-n", 20, "--ignore-eos", "--no-warm", *arguments]
            done = self.json("-m", model, *run, "--cache-gb", 0, "--dev-cache-gb", 0)
            return done["tokens"], done["usage"]

        model = self.small(hash_layers=3)
        (tokens, early), (want, late) = usage(), usage("--no-prefetch")
        self.assertEqual((tokens, late["guesses"]), (want, 0))
        picks = 20 * 3 * 3  # Tokens, layers, experts.
        self.assertEqual((early["guesses"], early["right_guesses"]), (picks, picks))

    def test_later_layers_are_guessed_from_the_streams(self):
        run = ["--tokens", "1", "-n", 20, "--ignore-eos", "--cache-gb", 0, "--dev-cache-gb", 0]
        usage = self.json("-m", self.small(hash_layers=0, experts=24), *run)["usage"]
        by_chance = usage["guesses"] * 3 / 24
        self.assertGreater(usage["right_guesses"], 2 * by_chance)

    def test_a_saved_state_resumes_exactly_from_inside_a_block(self):
        def run(count, *arguments):
            prompt = ["--tokens", harness.token_list(TOKENS[:count]), "-n", 1, "--batch", 5]
            return self.json("-m", model, *prompt, *arguments)

        model = self.small()
        states, spare, resumed, fresh = (self.scratch / name for name in "abcd")
        run(62, "--state-dir", states)
        shutil.copytree(states, spare)
        self.assertEqual(run(75, "--state-dir", spare)["reused_tokens"], 62)
        run(75, "--state-dir", states, "--dump-logits", resumed)
        run(75, "--dump-logits", fresh)
        self.assertEqual(resumed.read_text(), fresh.read_text())


class Files(Small):
    def test_the_dialects_and_a_draft_block_change_nothing(self):
        def upstream(w):
            del w.metadata["deepseek4.nextn_predict_layers"]
            w.describe({"swiglu_clamp_exp": 10.0, "swiglu_clamp_shexp": [10.0] * 3})
            bias = w.tensors["blk.2.exp_probs_b.bias"]
            w.tensors.update({"blk.0.exp_probs_b.bias": bias, "blk.2.exp_probs_b_vl.bias": bias})

        want = self.logits(self.small(), TOKENS)
        drafting = self.small(nextn=True, compress_ratios=(0, 4, 24, 0), hash_layers=2)
        for model in (self.small(upstream), drafting):
            np.testing.assert_array_equal(self.logits(model, TOKENS), want)

    def test_what_cannot_run_is_named(self):
        for change, cause in [
            (with_table(lambda ids: np.copyto(ids[9], 6)), f"{TABLE} names expert 6"),
            (with_table(lambda ids: np.copyto(ids[9], -1)), f"{TABLE} names expert -1"),
            (lambda w: w.tensors.pop(TABLE), "blk.1.ffn_gate_tid2eid"),
            (lambda w: w.describe({"hyper_connection.count": 2}), "2 streams"),
            (lambda w: w.describe({"attention.compress_ratios": [0, 4]}), "compress_ratios"),
        ]:
            self.assertIn(cause, self.refusal("-m", self.small(change), "--tokens", "1"))
