"""The dense Qwens: Qwen2 has biases on its projections, and Qwen3 norms on its heads."""

from dataclasses import dataclass

from ..weights import Weights
from .base import Recipe
from .feed_forward import gated_ffn


@dataclass(frozen=True, kw_only=True)
class Qwen2(Recipe):
    architecture: str = "qwen2"
    layers: int = 2
    width: int = 448
    heads: int = 7
    kv_heads: int = 1
    head_dim: int = 64
    rope_base: float = 1_000_000.0

    def describe(self, w: Weights) -> None:
        super().describe(w)
        del w.metadata["qwen2.attention.key_length"], w.metadata["qwen2.attention.value_length"]

    def layer(self, w: Weights, index: int) -> None:
        self.attention(w)
        self.attention_biases(w)
        w.norm("ffn_norm", self.width)
        gated_ffn(w, "", self.width, self.ffn_width)


@dataclass(frozen=True, kw_only=True)
class Qwen3(Recipe):
    architecture: str = "qwen3"
    tied: bool = True
    rope_base: float = 1_000_000.0

    def layer(self, w: Weights, index: int) -> None:
        self.attention(w)
        self.query_key_norms(w)
        w.norm("ffn_norm", self.width)
        gated_ffn(w, "", self.width, self.ffn_width)
