"""GLM-4.5: attention with biases and partial rope, a biased router and a shared expert."""

from dataclasses import dataclass

from ..weights import Weights
from .feed_forward import BiasedMoeRecipe


@dataclass(frozen=True, kw_only=True)
class Glm4Moe(BiasedMoeRecipe):
    architecture: str = "glm4moe"
    nextn: bool = True
    rms_epsilon: float = 1e-5
    rope_base: float = 1_000_000.0
    expert_scale: float = 2.5
    ffn_norm: str = "post_attention_norm"
    qk_norm: bool = True
    """GLM-4.5-Air has none."""

    def describe(self, w: Weights) -> None:
        super().describe(w)
        w.describe({"rope.dimension_count": self.head_dim // 2})

    def layer(self, w: Weights, index: int) -> None:
        self.attention(w)
        self.attention_biases(w)
        if self.qk_norm:
            self.query_key_norms(w)
        self.feed_forward(w, index)
