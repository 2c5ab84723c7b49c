#!/usr/bin/env python3
"""Checks a pulsar binary against reference logits. See README.md."""

import os
import sys
import tempfile
from pathlib import Path

_HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(_HERE.parent))

from conformance.cases import CASES  # noqa: E402
from conformance.suite import Suite  # noqa: E402

SUITE = Suite(CASES, _HERE / "reference")
CACHE = Path(tempfile.gettempdir()) / f"pulsar-conformance-{os.getuid()}"

if __name__ == "__main__":
    sys.exit(SUITE.main(CACHE))
