#!/usr/bin/env python3
"""Runs the tests that drive the binary, on several processes. See README.md."""

import argparse
import collections
import importlib
import multiprocessing
import os
import signal
import sys
import time
import traceback
import unittest
from concurrent.futures import ProcessPoolExecutor, as_completed
from fnmatch import fnmatchcase
from pathlib import Path

TESTS = Path(__file__).resolve().parent
MAX_JOBS = 8

_batches = []  # Filled before the workers fork, since a test cannot be pickled.


def discover(folder, patterns):
    """Returns batches of tests, and the modules that would not load."""
    batches, broken = [], []
    for path in sorted(folder.glob("test_*.py")):
        name = ".".join(path.relative_to(TESTS).with_suffix("").parts)
        try:
            classes = unittest.defaultTestLoader.loadTestsFromModule(importlib.import_module(name))
        except Exception:
            broken.append((name, traceback.format_exc()))
            continue
        for suite in classes:
            tests = [t for t in suite if any(fnmatchcase(t.id(), f"*{p}*") for p in patterns)]
            if tests and shares_a_fixture(type(tests[0])):
                batches.append(tests)
            else:
                batches.extend([test] for test in tests)
    return batches, broken


def shares_a_fixture(cls):
    return cls.setUpClass.__func__ is not unittest.TestCase.setUpClass.__func__


class Result(unittest.TestResult):
    passed = 0

    def addSuccess(self, test):
        self.passed += 1


def run_batch(index):
    """Returns the name, seconds, passes, failures and reasons for skipping."""
    tests, result, started = _batches[index], Result(), time.monotonic()
    unittest.TestSuite(tests).run(result)
    failures = [(test.id(), text) for test, text in result.errors + result.failures]
    skips = [reason for _, reason in result.skipped]
    return tests[0].id(), time.monotonic() - started, result.passed, failures, skips


def report(failures):
    for name, text in failures:
        print(f"FAIL {name}\n{text}", flush=True)
    return len(failures)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", help="run the tests whose names contain one")
    parser.add_argument("--full", action="store_true", help="run the tests in full/ instead")
    parser.add_argument("-v", "--verbose", action="store_true", help="list tests with their times")
    cores = min(len(os.sched_getaffinity(0)), MAX_JOBS)
    parser.add_argument("-j", "--jobs", type=int, default=cores, help="processes")
    args = parser.parse_intermixed_args()

    # A shell's background job ignores SIGINT, and so would every binary that a test interrupts.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    batches, broken = discover(TESTS / "full" if args.full else TESTS, args.patterns or [""])
    if not batches and not broken:
        parser.error("no test matches")
    _batches.extend(batches)
    passed, failed, skipped = 0, report(broken), collections.Counter()
    with ProcessPoolExecutor(args.jobs, multiprocessing.get_context("fork")) as pool:
        for done in as_completed(pool.submit(run_batch, i) for i in range(len(batches))):
            name, seconds, passes, failures, skips = done.result()
            passed += passes
            failed += report(failures)
            skipped.update(skips)
            if args.verbose and not skips:
                print(f"{seconds:6.1f} s  {name}", flush=True)
    for reason, count in skipped.items():
        print(f"skipped {count}: {reason}")
    print(f"{passed} passed, {failed} failed, {skipped.total()} skipped")
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())
