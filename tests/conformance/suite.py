"""Checks an engine against a set of cases, from the command line."""

import argparse
import signal
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from .case import Case, digests
from .engine import EngineError, run_engine
from .references import Reference

_USAGE = """%(prog)s [--strict] PULSAR_BINARY [CASE...]
       %(prog)s --write DIR [CASE...]
       %(prog)s --list"""


class StaleReferenceError(Exception):
    """A generated file is not the one that its reference was made from."""


@dataclass(frozen=True)
class Suite:
    """Cases, and the directory that holds their references."""

    cases: Sequence[Case]
    references: Path

    def select(self, names: Sequence[str]) -> list[Case]:
        """The cases with those names, or all of them when there are no names."""
        by_name = {case.name: case for case in self.cases}
        unknown = [name for name in names if name not in by_name]
        if unknown:
            raise ValueError(f"no such case: {', '.join(unknown)}")
        return [by_name[name] for name in names or by_name]

    def main(self, cache: Path) -> int:
        """Runs the command line, keeping models under `cache`. Returns the exit status."""
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # End quietly when piped into `head`.
        parser = argparse.ArgumentParser(usage=_USAGE)
        parser.add_argument("words", nargs="*", help=argparse.SUPPRESS)
        mode = parser.add_mutually_exclusive_group()
        mode.add_argument("--list", action="store_true", help="name and describe the cases")
        mode.add_argument("--write", type=Path, metavar="DIR", help="only generate the models")
        mode.add_argument(
            "--strict", action="store_true", help="allow unquantised cases 16-bit rounding only"
        )
        args = parser.parse_intermixed_args()
        checking = not (args.list or args.write)
        if checking and not args.words:
            parser.error("name the binary to check")
        try:
            cases = self.select(args.words[1:] if checking else args.words)
        except ValueError as error:
            parser.error(str(error))

        if checking:
            passed = sum(self._check(c, args.words[0], cache, strict=args.strict) for c in cases)
            print(f"{passed} passed, {len(cases) - passed} failed")
            return int(passed < len(cases))
        for case in cases:
            print(case.write(args.write)[0] if args.write else f"{case.name:<18} {case.summary}")
        return 0

    def _check(self, case: Case, binary: str, cache: Path, *, strict: bool) -> bool:
        reference = Reference.load(self.references, case.name)
        try:
            model = cached_model(case, reference.sha256, cache)
            logits = run_engine([binary], model, reference.tokens, case.recipe.vocabulary)
        except (EngineError, StaleReferenceError) as problem:
            print(f"{case.name:<18} {problem}  FAIL", flush=True)
            return False
        error = reference.error_of(logits)
        limit = reference.strict_limit if strict else reference.limit
        agreed = (logits.argmax(axis=1) == reference.argmax).mean()
        passed = error.share_of(limit) <= 1 and not reference.strays(logits)
        print(
            f"{case.name:<18} median {error.median:.4f} (limit {limit.median:.4f})"
            f"  p90 {error.p90:.4f} (limit {limit.p90:.4f})"
            f"  worst {reference.errors_of(logits).max():.3f}"
            f"  argmax {agreed:4.0%}  {'PASS' if passed else 'FAIL'}",
            flush=True,
        )
        return passed


def cached_model(case: Case, sha256: dict[str, str], cache: Path) -> Path:
    """The file to load, generated under `cache` unless it is there and intact."""
    directory = cache / max(sha256.values())[:16]
    paths = case.paths(directory)
    if digests(paths) != sha256:
        directory.mkdir(parents=True, exist_ok=True)
        # Files appear whole, so that several checks can share the cache.
        with tempfile.TemporaryDirectory(dir=directory) as staging:
            written = case.write(Path(staging))
            if digests(written) != sha256:
                raise StaleReferenceError("the generated file does not have the recorded SHA-256")
            for source, target in zip(written, paths, strict=True):
                source.replace(target)
    return paths[0]
