"""Files as other converters publish them give the same logits."""

import numpy as np

import harness
from conformance.gguf_writer import Tensor

TOKENS = range(3, 9)


def reshaped(reshape):
    def change(w):
        for name, tensor in w.tensors.items():
            w.tensors[name] = Tensor(reshape(name, tensor.shape), tensor.format, tensor.data)

    return change


class Published(harness.TestCase):
    def same(self, name, change):
        got, want = (self.logits(m, TOKENS) for m in (self.altered(name, change), self.model(name)))
        np.testing.assert_array_equal(got, want, name)

    def test_scales_for_another_engines_cache_are_skipped(self):
        def add(w):
            for name in ["blk.0.attn_k.k_scale", "blk.0.attn_v.v_scale"]:
                w.exact(name, np.full(1, 0.5, "f4"))

        self.same("qwen3moe", add)

    def test_stacks_of_matrices_may_be_flat_and_vectors_may_be_columns(self):
        def flat(_, shape):
            return (1, *shape) if len(shape) == 1 else (shape[0], int(np.prod(shape[1:])))

        for name in ["deepseek2", "deepseek4", "qwen35moe-fused", "gpt-oss", "inkling", "kimi-k3"]:
            self.same(name, reshaped(flat))

    def test_a_transpose_is_refused(self):
        swap = reshaped(lambda name, shape: shape[::-1] if "attn_k." in name else shape)
        self.assertIn("has the shape", self.refusal("-m", self.altered("llama", swap), "-p", "a"))
