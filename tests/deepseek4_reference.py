"""DeepSeek-V4 in numpy, for the fp8 and fp4 rounding that llama.cpp's references leave out.

It takes a conformance recipe with float weights and without YaRN, and computes in f64.
"""

import numpy as np

E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
E4M3 = np.array([k / 512 if k < 8 else (8 + k % 8) * 2.0 ** (k // 8 - 10) for k in range(127)])
ROTATED = 64


def rounded(x, block, magnitudes, least_peak):
    blocks = x.reshape(*x.shape[:-1], -1, block)
    peak = np.maximum(abs(blocks).max(-1, keepdims=True), least_peak)
    scale = 2 ** np.ceil(np.log2(peak / magnitudes[-1]))
    codes = np.searchsorted((magnitudes[1:] + magnitudes[:-1]) / 2, abs(blocks) / scale)
    return (np.sign(blocks) * magnitudes[codes] * scale).reshape(x.shape)


def fp8(x):
    return np.concatenate([rounded(x[..., :-ROTATED], 64, E4M3, 1e-4), x[..., -ROTATED:]], -1)


def fp4(x):
    size = x.shape[-1]
    signs = [[(-1) ** (a & b).bit_count() for a in range(size)] for b in range(size)]
    return rounded(x @ np.array(signs) / np.sqrt(size), 32, E2M1, 6 * 2.0**-126)


def rms(x):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def softmax(x, axis):
    powers = np.exp(x - x.max(axis, keepdims=True))
    return powers / powers.sum(axis, keepdims=True)


def rope(x, positions, base):
    """`x` has a row of heads for each position."""
    angles = positions[:, None, None] * base ** -np.arange(0, 1, 2 / ROTATED)
    turned = x[..., -ROTATED:].copy().view(complex) * np.exp(1j * angles)
    return np.concatenate([x[..., :-ROTATED], turned.view(float)], -1)


class Reference:
    def __init__(self, recipe, tensors, rounding):
        self.recipe, self.tensors, self.prefix = recipe, tensors, ""
        self.fp8, self.fp4 = (fp8, fp4) if rounding else (np.copy, np.copy)

    def __getitem__(self, name):
        tensor = self.tensors[self.prefix + name + ("" if name.endswith("bias") else ".weight")]
        values = tensor.data.view(f"<{tensor.format.name[0]}{tensor.format.block_bytes}")
        return values.astype(float).reshape(tensor.shape[::-1])

    def logits(self, tokens):
        streams = np.repeat(self["token_embd"][tokens, None], 4, 1)
        for layer, stride in enumerate(self.recipe.compress_ratios):
            self.prefix = f"blk.{layer}."
            streams = self.wrapped(streams, "attn", self.attention, stride)
            hashed = tokens if layer < self.recipe.hash_layers else None
            streams = self.wrapped(streams, "ffn", self.experts, hashed)
        self.prefix = ""
        x, _ = self.read(streams, "output_hc")
        return rms(x) * self["output_norm"] @ self["output"].T

    def read(self, streams, name):
        logits = rms(streams.reshape(len(streams), -1)) @ self[f"{name}_fn"].T
        kinds = np.minimum(np.arange(logits.shape[1]) // 4, 2)
        logits = logits * self[f"{name}_scale"][kinds] + self[f"{name}_base"]
        return np.einsum("ti,tid->td", sigmoid(logits[:, :4]) + 1e-6, streams), logits

    def wrapped(self, streams, name, block, argument):
        x, logits = self.read(streams, f"hc_{name}")
        carry = softmax(logits[:, 8:].reshape(-1, 4, 4), 2) + 1e-6
        for axis in [1] + 19 * [2, 1]:
            carry /= carry.sum(axis, keepdims=True) + 1e-6
        y = block(rms(x) * self[f"{name}_norm"], argument)
        return 2 * sigmoid(logits[:, 4:8, None]) * y[:, None] + carry.swapaxes(1, 2) @ streams

    def compressed(self, h, name, stride):
        count = len(h) // stride
        blocks = h[: count * stride].reshape(count, stride, -1)
        values = blocks @ self[f"{name}_kv"].T
        scores = blocks @ self[f"{name}_gate"].T + self[f"{name}_ape"]

        def overlapped(x, before):
            first, second = np.split(x, 2, -1)
            return np.concatenate([np.insert(first[:-1], 0, before, 0), second], 1)

        if stride == 4:
            values, scores = overlapped(values, 0), overlapped(scores, -np.inf)
        rows = rms((softmax(scores, 1) * values).sum(1)) * self[f"{name}_norm"]
        return rope(rows[:, None], np.arange(count) * stride, self.recipe.compress_rope_base)[:, 0]

    def attention(self, h, stride):
        recipe, p = self.recipe, np.arange(len(h))
        base = recipe.compress_rope_base if stride else recipe.rope_base
        source = rms(h @ self["attn_q_a"].T) * self["attn_q_a_norm"]
        q = rope(rms((source @ self["attn_q_b"].T).reshape(len(h), recipe.heads, -1)), p, base)
        keys = rope(rms(h @ self["attn_kv"].T)[:, None] * self["attn_kv_a_norm"], p, base)[:, 0]
        visible = (p <= p[:, None]) & (p > p[:, None] - recipe.window)
        if stride:
            pooled = self.compressed(h, "attn_compressor", stride)
            chosen = np.arange(len(pooled)) < (p[:, None] + 1) // stride
            if stride == 4:
                chosen &= self.index_ranks(h, source, chosen) < recipe.top_keys
            keys, visible = np.vstack([keys, pooled]), np.hstack([visible, chosen])
        keys = self.fp8(keys)
        weights = np.exp(q @ keys.T / np.sqrt(recipe.head_dim)) * visible[:, None]
        totals = weights.sum(-1) + np.exp(self["attn_sinks"])
        heads = rope(weights @ keys / totals[..., None], -p, base)
        matrices = np.split(self["attn_output_a"], recipe.output_groups)
        groups = np.split(heads.reshape(len(h), -1), recipe.output_groups, 1)
        joined = np.hstack([x @ matrix.T for x, matrix in zip(groups, matrices, strict=True)])
        return joined @ self["attn_output_b"].T

    def index_ranks(self, h, source, visible):
        q = (source @ self["indexer.attn_q_b"].T).reshape(len(h), self.recipe.index_heads, -1)
        q = self.fp4(rope(q, np.arange(len(h)), self.recipe.compress_rope_base))
        keys = self.fp4(self.compressed(h, "indexer_compressor", 4))
        scores = np.einsum("tj,tjn->tn", h @ self["indexer.proj"].T, np.maximum(q @ keys.T, 0))
        return np.where(visible, -scores, np.inf).argsort(1, kind="stable").argsort(1)

    def experts(self, h, hashed):
        def network(suffix, expert=...):
            gate, up, down = (self[f"ffn_{r}_{suffix}"][expert] for r in ("gate", "up", "down"))
            gated = np.minimum(h @ gate.T, 10)
            return gated * sigmoid(gated) * np.clip(h @ up.T, -10, 10) @ down.T

        scores = np.sqrt(np.logaddexp(0, h @ self["ffn_gate_inp"].T))
        if hashed is None:
            picks = (-scores - self["exp_probs_b.bias"]).argsort(1)[:, : self.recipe.experts_used]
        else:
            picks = self["ffn_gate_tid2eid"][hashed]
        experts = range(self.recipe.experts)
        weights = scores * (picks[..., None] == experts).sum(1)
        weights *= self.recipe.expert_scale / weights.sum(1, keepdims=True)
        return network("shexp") + sum(weights[:, [e]] * network("exps", e) for e in experts)
