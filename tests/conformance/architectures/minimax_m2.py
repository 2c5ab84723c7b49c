"""MiniMax M2: norms over all heads, partial rope, and a biased router without a shared expert."""

from dataclasses import dataclass

from ..weights import Weights
from .feed_forward import SIGMOID, MoeRecipe


@dataclass(frozen=True, kw_only=True)
class MiniMaxM2(MoeRecipe):
    architecture: str = "minimax-m2"
    heads: int = 6
    ffn_width: int = 128
    rope_base: float = 5_000_000.0

    def describe(self, w: Weights) -> None:
        super().describe(w)
        w.describe({"expert_gating_func": SIGMOID, "rope.dimension_count": self.head_dim // 2})

    def layer(self, w: Weights, index: int) -> None:
        self.attention(w)
        self.joint_query_key_norms(w)
        w.norm("ffn_norm", self.width)
        self.router(w)
        self.selection_bias(w)
        self.routed_experts(w)
