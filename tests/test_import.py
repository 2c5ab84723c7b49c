"""A safetensors import gives transformers' answers, or is refused by the name of a key."""

import json
import math

import numpy as np

import harness
import import_cases
from checkpoints import HEAD_WIDTH, HEADS, KV_HEADS, LAYERS, TOKENS, WIDTH, Checkpoint

REFERENCE_IDS = json.loads((harness.TESTS / "tokenizer/imports.json").read_text())


class ImportCase(harness.TestCase):
    def convert(self, folder):
        self.output = self.scratch / "out.gguf"
        self.pulsar("quant", "-i", folder, "-o", self.output, "--default", "f32")
        return self.json("inspect", self.output)["metadata"]

    def refused(self, folder):
        return self.refusal("quant", "-i", folder, "--dry-run")

    def folder(self, kind="llama", without=(), generation=None, **config):
        checkpoint = Checkpoint(kind)
        checkpoint.config |= config
        for key in without:
            del checkpoint.config[key]
        folder = checkpoint.write(self.scratch / kind)
        if generation:
            (folder / "generation_config.json").write_text(json.dumps(generation))
        return folder


@harness.for_each(import_cases.HONOURED)
class Tokenizers(ImportCase):
    def check_ids_are_those_of_transformers(self, name):
        self.convert(import_cases.write(self.scratch / "in", import_cases.HONOURED[name]))
        for text, ids in zip(import_cases.TEXTS, REFERENCE_IDS[name], strict=True):
            if ids[:2] == [0, 0]:  # BOS is never doubled.
                ids = ids[1:]
            self.assertEqual(
                self.json("tokenize", "-m", self.output, "-p", text)["tokens"], ids, text
            )

    def test_what_no_gguf_can_say_is_refused(self):
        for number, (key, contents) in enumerate(import_cases.REFUSED.items()):
            self.assertIn(
                key, self.refused(import_cases.write(self.scratch / f"{number}", contents))
            )

    def test_granite_is_split_as_its_own_tokenizer_says(self):
        self.assertEqual(self.convert(self.folder("granitemoe"))["tokenizer.ggml.pre"], "gpt-2")

    def test_the_template_for_tools_carries_over(self):
        listed = [{"name": name, "template": name} for name in ("tool_use", "default")]
        contents = import_cases.files(settings={"chat_template": listed})
        keys = self.convert(import_cases.write(self.scratch / "in", contents))
        self.assertEqual(keys["tokenizer.chat_template"], "default")
        self.assertEqual(keys["tokenizer.chat_template.tool_use"], "tool_use")


class Generation(ImportCase):
    def reply(self, **generation):
        self.convert(self.folder(generation=generation))
        return self.json("-m", self.output, "--tokens", "5,6,7", "-n", 4)["tokens"]

    def test_any_number_of_end_tokens_end_a_reply(self):
        first, *rest = self.reply(eos_token_id=TOKENS - 1)
        self.assertTrue(rest)
        others = [token for token in range(6) if token != first]
        self.assertLessEqual(len(self.reply(eos_token_id=[*others, first])), 1)

    def test_suppressed_tokens_and_bad_words_are_not_generated(self):
        first = self.reply(num_beams=1, min_length=0, bad_words_ids=None)[0]
        self.assertNotIn(first, self.reply(suppress_tokens=[first]))
        self.assertNotIn(first, self.reply(bad_words_ids=[[first]]))


def first_logits(weights, token, normalize):
    """Qwen3-MoE at position 0, where attention is its value alone."""

    def norm(x, name):
        return x / np.sqrt((x * x).mean() + 1e-5) * weights[f"{name}.weight"]

    x = weights["token_embd.weight"][token].astype("f8")
    for block in (f"blk.{layer}" for layer in range(LAYERS)):
        values = weights[f"{block}.attn_v.weight"] @ norm(x, f"{block}.attn_norm")
        heads = values.reshape(KV_HEADS, HEAD_WIDTH).repeat(HEADS // KV_HEADS, 0)
        x = x + weights[f"{block}.attn_output.weight"] @ heads.ravel()
        h = norm(x, f"{block}.ffn_norm")
        scores = np.exp(weights[f"{block}.ffn_gate_inp.weight"] @ h)
        picks = np.argsort(scores)[-2:]
        for expert in picks:
            gate, up, down = (
                weights[f"{block}.ffn_{role}_exps.weight"][expert]
                for role in ("gate", "up", "down")
            )
            share = scores[expert] / (scores[picks] if normalize else scores).sum()
            x = x + share * (down @ (gate @ h / (1 + np.exp(-gate @ h)) * (up @ h)))
    return weights["output.weight"] @ norm(x, "output_norm")


class Configurations(ImportCase):
    def test_qwens_picks_are_normalized_only_where_the_config_says(self):
        for config in ({}, {"norm_topk_prob": False}, {"norm_topk_prob": True}):
            self.convert(self.folder("qwen3_moe", **config))
            expected = first_logits(Checkpoint("qwen3_moe").expected, 5, any(config.values()))
            found = self.logits(self.output, [5, 6])[0]
            np.testing.assert_allclose(found[:TOKENS], expected[:TOKENS], atol=5e-3)

    def test_absent_keys_have_the_familys_defaults(self):
        absent = ["rms_norm_eps", "num_experts_per_tok", "max_position_embeddings"]
        keys = self.convert(self.folder("mixtral", absent))
        self.assertEqual(keys["llama.rope.freq_base"], 1e6)
        self.assertAlmostEqual(keys["llama.attention.layer_norm_rms_epsilon"], 1e-5, 9)
        self.assertEqual(
            (keys["llama.expert_used_count"], keys["llama.context_length"]), (2, 2**17)
        )
        keys = self.convert(self.folder(model_type="mistral", max_position_embeddings=2**15))
        self.assertEqual((keys["llama.rope.freq_base"], keys["llama.context_length"]), (1e4, 4096))
        self.assertIn("lm_head", self.refused(self.folder("granitemoe", ["tie_word_embeddings"])))

    def test_yarn_scales_and_ramps_as_in_transformers(self):
        def gain(mscale):
            return 1 + 0.1 * mscale * math.log(4)

        for parameters, magnitude, truncates in [
            ({"mscale": 0.7, "mscale_all_dim": 1.3}, gain(0.7) / gain(1.3), True),
            ({"mscale": 0.7, "mscale_all_dim": 0, "beta_fast": 0}, gain(1), True),
            ({"mscale": 0.7, "mscale_all_dim": 1, "attention_factor": 2}, 2, True),
            ({"truncate": False, "factor": None}, gain(1), False),
        ]:
            yarn = {"type": "yarn", "factor": 4, "original_max_position_embeddings": 128}
            keys = self.convert(self.folder(rope_scaling=yarn | parameters | {"rope_theta": 500}))
            scaling = {key.removeprefix("llama.rope.scaling."): keys[key] for key in keys}
            self.assertEqual((scaling["factor"], keys["llama.rope.freq_base"]), (4, 500))
            self.assertAlmostEqual(scaling.get("attn_factor", 1) * gain(1), magnitude, 6)
            self.assertEqual(scaling.get("yarn_truncate", True), truncates)

    def test_a_stored_head_is_used_even_where_the_config_ties_it(self):
        self.convert(self.folder())
        untied = self.logits(self.output, [5, 6])
        self.convert(self.folder(tie_word_embeddings=True))
        np.testing.assert_array_equal(self.logits(self.output, [5, 6]), untied)

    def test_a_variant_is_refused_by_its_key(self):
        for key, value in {
            "partial_rotary_factor": 0.5,
            "attention_bias": False,
            "hidden_act": "gelu",
            "is_causal": False,
            "layer_types": ["linear_attention"] * LAYERS,
            "per_layer_config": {"0": {"hidden_size": WIDTH}},
            "rope_parameters": {"full_attention": {"rope_theta": 5}},
            "no_repeat_ngram_size": 3,
        }.items():
            self.assertIn(key, self.refused(self.folder(**{key: value})))
