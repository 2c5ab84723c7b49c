"""OLMoE: norms over all heads, and a softmax router whose picks are not normalised."""

from dataclasses import dataclass

from ..weights import Weights
from .feed_forward import MoeRecipe


@dataclass(frozen=True, kw_only=True)
class Olmoe(MoeRecipe):
    architecture: str = "olmoe"
    heads: int = 2
    ffn_width: int = 128
    rms_epsilon: float = 1e-5

    def layer(self, w: Weights, index: int) -> None:
        self.attention(w)
        self.joint_query_key_norms(w)
        w.norm("ffn_norm", self.width)
        self.router(w)
        self.routed_experts(w)
