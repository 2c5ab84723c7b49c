"""Drives the compiled tools over a case's model."""

import argparse
import runpy
import subprocess
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

HERE = Path(__file__).resolve().parent
TESTS = HERE.parent
sys.path.insert(0, str(TESTS))

from conformance.case import Case  # noqa: E402
from conformance.engine import run_engine  # noqa: E402
from conformance.gguf_writer import write_model  # noqa: E402
from conformance.prng import Floats  # noqa: E402
from conformance.suite import Suite  # noqa: E402
from conformance.weights import Weights  # noqa: E402

__all__ = ["Case", "Oracle", "Suite", "Weights", "has_indexer", "parse_command_line"]


def parse_command_line(
    description: str | None, *, inkling: bool = False
) -> tuple[Path, Suite, list[Case]]:
    """Returns the directory of the compiled tools, a suite, and the cases chosen from it.

    Inkling has an oracle of its own, so the suite holds either its cases or all the others.
    """
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("cases", nargs="*", metavar="CASE", help="all of them by default")
    parser.add_argument("--bin", type=Path, default=HERE / "bin", help="the compiled tools")
    parser.add_argument(
        "--suite", default=str(TESTS / "conformance/check.py"), help="a script that defines SUITE"
    )
    args = parser.parse_args()
    suite: Suite = runpy.run_path(args.suite)["SUITE"]
    kept = [case for case in suite.cases if (case.recipe.architecture == "inkling") == inkling]
    suite = Suite(kept, suite.references)
    try:
        return args.bin, suite, suite.select(args.cases)
    except ValueError as error:
        parser.error(str(error))


def has_indexer(weights: Weights) -> bool:
    """Whether a model attends to a selection of its keys."""
    return any(".indexer." in name for name in weights.tensors)


@dataclass(frozen=True)
class Oracle:
    """llama.cpp, with one model written out in a scratch directory."""

    tools: Path
    scratch: Path
    case: Case
    weights: Weights

    def __post_init__(self) -> None:
        write_model([self._path("stored")], self.weights.metadata, self.weights.tensors)
        self._recode("f32")

    def pick_tokens(self) -> NDArray[np.uint16]:
        """A sequence of the case's length that keeps clear of near-ties."""
        command = [str(self.tools / "pick_tokens"), "-m", str(self._path("f32"))]
        command += ["--length", str(self.case.length), *self._flash(wanted=False)]
        listing = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
        return np.array([int(token) for token in listing.split(",")], dtype=np.uint16)

    def exact(self, tokens: Iterable[int]) -> Floats:
        """The logits with every weight, activation and cached value in f32."""
        return self._logits("f32", tokens, self._flash(wanted=False))

    def rounded(self, tokens: Iterable[int], matrices: str) -> Floats:
        """The logits as a fast engine would compute them, with matrices in the given format."""
        if matrices != "stored":
            self._recode(matrices)
        flags = [*self._flash(wanted=True), "--f16-cache", "--batch", "37"]
        return self._logits(matrices, tokens, flags)

    def _flash(self, *, wanted: bool) -> list[str]:
        if self.weights.architecture == "minimax-m3":
            # llama.cpp runs sparse layers dense without flash attention, and aborts with it
            # when no layer is sparse.
            wanted = has_indexer(self.weights)
        return ["--flash"] if wanted else []

    def _logits(self, matrices: str, tokens: Iterable[int], flags: list[str]) -> Floats:
        command = [str(self.tools / "dump_logits"), *flags]
        return run_engine(command, self._path(matrices), tokens, self.case.recipe.vocabulary)

    def _recode(self, matrices: str) -> None:
        command = [self.tools / "recode", self._path("stored"), self._path(matrices)]
        subprocess.run([*map(str, command), matrices], check=True)

    def _path(self, matrices: str) -> Path:
        return self.scratch / f"{matrices}.gguf"
