"""Qwen3-Next: Qwen3.5's layers, with the heads in the checkpoint's order."""

from dataclasses import dataclass

from ..weights import Weights
from .qwen35 import Qwen35Moe


@dataclass(frozen=True, kw_only=True)
class Qwen3Next(Qwen35Moe):
    architecture: str = "qwen3next"
    interleaved: bool = False
    """Whether one matrix gives queries, keys, values and gates, as in the first files."""

    def describe(self, w: Weights) -> None:
        super().describe(w)
        del w.metadata["qwen3next.rope.dimension_sections"]

    def _wide_projections(self, w: Weights, channels: int, gates: int) -> None:
        if self.interleaved:
            w.matrix("ssm_in", self.width, channels + gates)
        else:
            super()._wide_projections(w, channels, gates)

    def _rate_projections(self, w: Weights) -> None:
        w.matrix("ssm_ba", self.width, 2 * self.value_heads, gain=1.5)
