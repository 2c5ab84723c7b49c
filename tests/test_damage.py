"""Damaged weights never answer, and the zeros that converters write still load."""

import os
import subprocess

import numpy as np

import edits
import harness

RUN = ["--tokens", harness.token_list(range(5, 45)), "-n", 2, "--no-warm", "--ignore-eos", "-m"]
STREAMED = {"PULSAR_CACHE_GB": 0, "PULSAR_DEV_CACHE_GB": 0}
RUN_BYTES = 64 << 10


def write_zeros(model, offset, length):
    with open(model, "r+b") as file:
        file.seek(offset)
        file.write(bytes(length))


class Files(harness.TestCase):
    def tensor(self, model, name):
        return next(t for t in self.json("inspect", model)["tensors"] if name in t["name"])

    def with_holes(self, model):
        copy = model.with_name("sparse.gguf")
        subprocess.run(["cp", "--sparse=always", model, copy], check=True)
        with open(copy, "rb") as file:
            if file.seek(0, os.SEEK_HOLE) == copy.stat().st_size:
                self.skipTest("the file system has no holes")
        return copy


@harness.on_each_backend
class Reads(Files):
    def test_zeros_in_any_kind_of_weight_fail_the_run_by_name(self):
        for name in ["token_embd", "blk.1.attn_q.", "blk.0.ffn_down_exps"]:
            model = self.model("qwen3moe")
            write_zeros(model, self.tensor(model, name)["offset"] + 1100, RUN_BYTES)
            for env in [{}, STREAMED]:
                self.assertRegex(self.refusal(*RUN, model, env=env), f"tensor {name}.* is damaged")


class Zeros(Files):
    def test_a_run_is_found_across_small_experts_by_each_way_of_reading(self):
        model = self.model("quant-q4_K")
        experts = self.tensor(model, "blk.0.ffn_up_exps")
        write_zeros(model, experts["offset"] // 4096 * 4096 + 8192, RUN_BYTES)
        for io in ["uring", "pread", "buffered"]:
            self.assertIn("ffn_up_exps", self.refusal(*RUN, model, "--io", io, env=STREAMED))

    def test_one_side_inside_a_row_is_enough(self):
        for start, length in [(0, RUN_BYTES + 100), (412, RUN_BYTES + 100)]:
            model = self.model("qwen3moe")
            write_zeros(model, self.tensor(model, "token_embd")["offset"] + start, length)
            self.assertIn("token_embd", self.refusal(*RUN, model))

    def test_holes_are_refused_before_they_are_read(self):
        model = self.model("qwen3moe")
        start = min(tensor["offset"] for tensor in self.json("inspect", model)["tensors"])
        size, middle = model.stat().st_size, self.tensor(model, "blk.1.ffn_up_exps")["offset"] + 100
        quant = ["quant", "-o", self.scratch / "out.gguf", "-i"]
        for offset, end in [(middle, middle + RUN_BYTES), (middle, size), (start, size)]:
            write_zeros(model, offset, end - offset)
            for command in (RUN, ["inspect"], quant):
                self.assertIn("a hole", self.refusal(*command, self.with_holes(model)))

    def test_rows_and_columns_of_padding_load(self):
        def pad(w):
            edits.values(w.tensors["token_embd.weight"])[-150:] = 0
            edits.values(w.tensors["blk.0.ffn_up_exps.weight"])[2:5] = 0
            for part in [np.s_[..., -40:], np.s_[1:4]]:
                edits.values(w.tensors["blk.1.ffn_gate_exps.weight"])[part] = 0

        model = self.altered("qwen3moe", pad)
        want, sparse = self.json(*RUN, model)["tokens"], self.with_holes(model)
        self.pulsar("inspect", sparse)
        self.assertEqual(self.json(*RUN, sparse, env=STREAMED)["tokens"], want)


class Lengths(Files):
    def test_a_download_that_started_over_is_refused(self):
        model = self.model("qwen3moe")
        whole = model.read_bytes()
        for first, second in [(0.5, 1), (0.01, 1), (0.9, 0.6), (1, 1)]:
            model.write_bytes(b"".join(whole[: int(n * len(whole))] for n in (first, second)))
            for command in (RUN, ["inspect"]):
                self.assertIn("started over", self.refusal(*command, model))

    def test_padding_or_a_signature_at_the_end_does_no_harm(self):
        for more in [bytes(100_000), b"signed" * 1000]:
            model = self.model("llama")
            model.write_bytes(model.read_bytes() + more)
            self.pulsar(*RUN, model)


def spoil(name, offset=0):
    """Sets the bits of one f32, or of two halves, which makes them NaN."""
    return lambda w: w.tensors[name].data.view("u1").reshape(-1)[offset : offset + 4].fill(0xFF)


class NotNumbers(harness.TestCase):
    def stops(self, case, name, *flags):
        said = self.refusal(*RUN, self.altered(case, spoil(name)), *flags)
        self.assertIn("not finite", said, name)

    def test_rounding_the_activations_does_not_hide_them(self):
        for name in ["blk.0.attn_q", "blk.1.attn_output", "blk.0.ffn_up_exps", "blk.1.attn_v"]:
            for flags in [[], ["--batch", 1], ["--simd", "scalar"]]:
                self.stops("quant-q8_0", f"{name}.weight", *flags)

    def test_nor_does_rounding_the_cache(self):
        for kv in ["fp16", "fp8", "q8_0", "q4_0"]:
            for name in ["blk.0.attn_k.weight", "blk.0.attn_v.weight"]:
                self.stops("llama", name, "--kv", kv)

    def test_nor_does_quantizing_at_load(self):
        self.stops("llama", "blk.0.attn_v.weight", "--dense-type", "q8_0")

    def test_nor_does_a_router_or_a_clamp(self):
        self.stops("hy_v3", "blk.1.ffn_gate_inp.weight")
        self.stops("inkling", "blk.1.ffn_gate_inp.weight")
        self.stops("minimax-m3", "blk.0.ffn_gate.weight")


@harness.on_each_backend
class OnlyRanking(harness.TestCase):
    def test_nan_that_would_miss_the_logits_stops_the_load(self):
        for case, part in [
            ("glm-dsa", "indexer"),
            ("deepseek4", "indexer"),
            ("minimax-m3", "indexer"),
            ("kimi-k3", "blk.1.attn_res_score"),
        ]:
            names = [t["name"] for t in self.json("inspect", self.model(case))["tensors"]]
            first = next(name for name in names if part in name).split(".")[1]
            for name in [n for n in names if part in n and n.startswith(f"blk.{first}.")]:
                said = self.refusal(*RUN, self.altered(case, spoil(name)))
                self.assertIn("not finite", said, name)
