"""DeepSeek-V3.2: an indexer in every layer, YaRN, and experts in groups."""

from dataclasses import dataclass

from ..weights import Weights
from .base import Yarn
from .glm_dsa import GlmDsa


@dataclass(frozen=True, kw_only=True)
class DeepSeek32(GlmDsa):
    architecture: str = "deepseek32"
    layers: int = 2
    nextn: bool = True
    context: int = 10_240
    head_dim: int = 192
    value_dim: int = 128
    rms_epsilon: float = 1e-6
    rope_base: float = 10_000.0
    yarn: Yarn | None = Yarn(40.0, 256)
    groups: int = 2
    query_gain: float = 0.9  # YaRN nearly doubles the scores.

    def describe(self, w: Weights) -> None:
        super().describe(w)
        w.describe({"expert_group_count": self.groups, "rope.scaling.yarn_log_multiplier": 0.1})
