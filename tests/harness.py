"""What the tests that drive the binary share. See README.md."""

import ctypes
import fcntl
import functools
import json
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
import unittest
from dataclasses import replace
from pathlib import Path

import numpy as np

from conformance.check import CACHE, SUITE
from conformance.gguf_writer import write_model
from conformance.references import Reference
from conformance.suite import cached_model

TESTS = Path(__file__).resolve().parent
ROOT = TESTS.parent
BINARY = Path(os.environ.get("PULSAR_TEST_BINARY") or ROOT / "target/release/pulsar").absolute()
BACKENDS = (os.environ.get("PULSAR_TEST_BACKENDS") or "cpu,gpu").split(",")
EMULATOR = ROOT / "target/emulator"
USER_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "pulsar"
GRANITE = Path(os.environ.get("PULSAR_TEST_GRANITE") or USER_CACHE / "granite-3.1-1b-a400m")
"""The safetensors folder, for the tests in `full/`."""
GRANITE_Q8_0 = Path(os.environ.get("PULSAR_TEST_GRANITE_Q8_0") or f"{GRANITE}-q8_0.gguf")

HANG_SECONDS = 600
_INHERITED = tuple("PATH PYTHONPATH HOME TMPDIR LD_LIBRARY_PATH CXX CUDA_ PULSAR_EMULATOR_".split())
# A child's peak starts from its parent's, so the parent must be a small process, not a test worker.
_PEAK_METER = """
import resource, subprocess, sys
status = subprocess.call(sys.argv[1:], stdout=subprocess.DEVNULL)
print(status, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


@functools.cache
def has_gpu():
    """Asks the driver, not Pulsar: a binary that overlooks the card must fail, not skip."""
    probe = "import ctypes, sys; sys.exit(ctypes.CDLL('libcuda.so.1').cuInit(0) != 0)"
    return subprocess.run([sys.executable, "-c", probe], capture_output=True).returncode == 0


def _gcc_version():
    """What the C++ compiler claims to be: 4 from Clang, and 0 where there is none."""
    macros = subprocess.getoutput("${CXX:-g++} -dM -E -x c++ /dev/null")
    found = re.search(r"#define __GNUC__ (\d+)", macros)
    return int(found[1]) if found else 0


@functools.cache
def build_emulator(*targets):
    """Brings the fake driver up to date. It compiles kernels itself, when they are asked for."""
    if platform.machine() != "x86_64" or not shutil.which("make") or _gcc_version() < 12:
        raise unittest.SkipTest("the emulator needs x86-64, make and g++ 12 or later")
    EMULATOR.mkdir(parents=True, exist_ok=True)
    with open(EMULATOR / "driver.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        make = ["make", "-s", "-C", TESTS / "emulator", *targets]
        subprocess.run(make, stdout=subprocess.DEVNULL, check=True)


def backend_variables(backend):
    """What makes the binary use a back end. Skips the test where that one cannot run."""
    if backend == "cpu":
        return {"PULSAR_GPU": "off"}
    if backend == "emulated":
        build_emulator()
        return {"PULSAR_GPU": "0", "LD_LIBRARY_PATH": str(EMULATOR)}
    if not has_gpu():
        raise unittest.SkipTest("no GPU")
    return {"PULSAR_GPU": "0"}


def give_up_capability(number):
    """In a `preexec_fn`, makes root obey what binds other users. For them it does nothing."""
    drop_from_bounding_set = 24
    ctypes.CDLL(None).prctl(drop_from_bounding_set, ctypes.c_ulong(number))


def conformance_case(name):
    """A conformance case and its reference."""
    return SUITE.select([name])[0], Reference.load(SUITE.references, name)


def token_list(tokens):
    """The value of `--tokens`."""
    return ",".join(map(str, tokens))


class TestCase(unittest.TestCase):
    """Runs the binary on `self.backend`, with none of the caller's settings."""

    backend = "cpu"

    @functools.cached_property
    def scratch(self):
        """A folder that lasts as long as the test."""
        folder = tempfile.TemporaryDirectory(prefix="pulsar-test-")
        self.addCleanup(folder.cleanup)
        return Path(folder.name)

    def environment(self, env=None):
        """The binary's environment. `env` adds variables, or with None removes them."""
        variables = {k: v for k, v in os.environ.items() if k.startswith(_INHERITED)}
        variables["XDG_CACHE_HOME"] = self.scratch / "cache"
        variables |= backend_variables(self.backend) | (env or {})
        return {name: str(value) for name, value in variables.items() if value is not None}

    def pulsar(self, *arguments, env=None, stdin="", status=0, timeout=HANG_SECONDS, **options):
        """Runs the binary to its end and checks its status, one or a tuple. Output is text."""
        command = [str(BINARY), *map(str, arguments)]
        done = subprocess.run(
            command,
            input=stdin.encode() if isinstance(stdin, str) else stdin,
            env=self.environment(env),
            capture_output=True,
            timeout=timeout,
            **options,
        )
        done.stdout = done.stdout.decode(errors="surrogateescape")
        done.stderr = done.stderr.decode(errors="replace")
        shown = " ".join(word[:100] for word in command)
        allowed = status if isinstance(status, tuple) else (status,)
        self.assertIn(done.returncode, allowed, f"\n{env or ''} {shown}\n{done.stderr[-3000:]}")
        return done

    def json(self, *arguments, **options):
        """Runs the binary with `--json`, and parses the last line or else all that it prints."""
        output = self.pulsar(*arguments, "--json", **options).stdout
        last = output.rstrip("\n").rpartition("\n")[2]
        return json.loads(last if last.startswith("{") else output)

    def refusal(self, *arguments, status=1, **options):
        """Expects a single error, and returns it from `error:` on."""
        stderr = self.pulsar(*arguments, status=status, **options).stderr
        self.assertEqual(stderr.count("error:"), 1, stderr)
        return stderr[stderr.index("error:") :]

    def frugally(self, *arguments, status):
        """Runs the binary, checks its peak memory, and returns what it says on stderr."""
        command = [sys.executable, "-I", "-c", _PEAK_METER, BINARY, *map(str, arguments)]
        done = subprocess.run(command, env=self.environment(), capture_output=True, text=True)
        ended, peak_kib = map(int, done.stdout.split())
        self.assertEqual(ended, status, done.stderr)
        self.assertLess(peak_kib * 1024, 100e6)
        return done.stderr

    def model(self, name):
        """A private copy of a conformance model, with no census yet. The test may damage it."""
        case, reference = conformance_case(name)
        folder = Path(tempfile.mkdtemp(dir=self.scratch))
        cached = cached_model(case, reference.sha256, CACHE)
        for path in case.paths(cached.parent):
            shutil.copyfile(path, folder / path.name)
        return folder / cached.name

    def altered(self, name, change=lambda _: None, **recipe):
        """A conformance model of other sizes, or after `change` has edited its `Weights`."""
        case, _ = conformance_case(name)
        weights = replace(case.recipe, **recipe).build(name, case.storage)
        change(weights)
        paths = case.paths(Path(tempfile.mkdtemp(dir=self.scratch)))
        write_model(paths, weights.metadata, weights.tensors)
        return paths[0]

    def logits(self, model, tokens, *arguments, env=None):
        """A row of logits for each token, by teacher forcing."""
        dump = self.scratch / "logits.bin"
        forcing = ["--tokens", token_list(tokens), "--teacher-force", "--dump-logits", dump]
        self.pulsar("-m", model, *forcing, *arguments, env=env)
        return read_logits(dump)


def read_logits(dump):
    """Parses what `--teacher-force --dump-logits` writes."""
    vocabulary = int(np.fromfile(dump, "<u4", 1)[0])
    return np.fromfile(dump, "<f4", offset=4).reshape(-1, vocabulary)


def on_backends(*backends):
    """A class decorator: each `test_x` becomes `test_x_on_cpu` and so on, for those selected."""

    def bound(test, backend):
        @functools.wraps(test)
        def run(self):
            self.backend = backend
            backend_variables(backend)
            test(self)

        return run

    def decorate(cls):
        for name, test in list(vars(cls).items()):
            if name.startswith("test_"):
                delattr(cls, name)
                for backend in set(backends) & set(BACKENDS):
                    setattr(cls, f"{name}_on_{backend}", bound(test, backend))
        return cls

    return decorate


on_each_backend = on_backends("cpu", "gpu", "emulated")
on_cuda = on_backends("gpu", "emulated")
on_hardware = on_backends("cpu", "gpu")
"""For what would take the emulator too long."""


def for_each(values):
    """A class decorator: each `check_x(self, value)` becomes a `test_x_VALUE` for each value."""

    def bound(check, value):
        return lambda self: check(self, value)

    def decorate(cls):
        for name, check in list(vars(cls).items()):
            if name.startswith("check_"):
                for value in values:
                    setattr(cls, f"test_{name.removeprefix('check_')}_{value}", bound(check, value))
        return cls

    return decorate
