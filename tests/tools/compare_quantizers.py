"""Prints the table of docs/quantizing.md: `pulsar quant` beside llama-quantize, on one recipe.

KL is the mean divergence from the unquantized model over every position of the text, with Pulsar
running all the files. Times are CPU seconds on one thread.
"""

import argparse
import os
import resource
import subprocess
import tempfile
from pathlib import Path

import numpy as np

TYPES = ["f16", "bf16", "q8_0", "q6_K", "q5_K", "q4_K", "q4_0", "q3_K", "q2_K"]
TYPES += ["q2_K+i", "iq2_xxs+i"]


def cpu_seconds(*command):
    def used():
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    before, env = used(), os.environ | {"PULSAR_NO_WARM": "1"}
    done = subprocess.run(list(map(str, command)), capture_output=True, env=env)
    if done.returncode != 0:
        raise SystemExit(done.stderr.decode(errors="replace")[-2000:])
    return used() - before


def logits(pulsar, model, text, dump):
    cpu_seconds(pulsar, "-m", model, "-f", text, "--teacher-force", "--dump-logits", dump)
    return np.memmap(dump, "<f4", "r", offset=4).reshape(-1, np.fromfile(dump, "<u4", 1)[0])


def log_softmax(row):
    row = row - row.max()
    return row - np.log(np.exp(row).sum())


def mean_kl(reference, other):
    pairs = zip(map(log_softmax, reference), map(log_softmax, other), strict=True)
    return np.mean([(np.exp(p) * (p - q)).sum() for p, q in pairs])


def commands(options, kind, output):
    """Ours and theirs. `+i` after a type adds the importance matrix."""
    name = kind.removesuffix("+i")
    imatrix = ["--imatrix", options.imatrix] if name != kind else []
    ours = [options.pulsar, "quant", "-i", options.model, "-o", output, "-t", 1, *imatrix]
    theirs = [options.llama_quantize, *imatrix]
    for pattern in options.patterns:
        ours += ["--map", f"{pattern}={name}"]
        theirs += ["--tensor-type", f"{pattern.replace('.', '[.]')}={name}"]
    return ours, [*theirs, options.model, output, "q8_0", 1]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("pulsar", "llama_quantize", "model", "text", "imatrix"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--types", nargs="+", default=TYPES)
    parser.add_argument("--patterns", nargs="+", default=["_exps."], help="the rest is q8_0")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        output, dump, first = (Path(folder) / name for name in ("out.gguf", "dump", "first"))
        reference = logits(options.pulsar, options.model, options.text, first)
        print(f"{len(reference)} tokens\n")
        print("| Type | KL | Seconds | llama-quantize: KL | Seconds |\n|---|---|---|---|---|")
        for kind in options.types:
            print(f"| {kind} |", end="")
            for command in commands(options, kind, output):
                seconds = cpu_seconds(*command)
                kl = mean_kl(reference, logits(options.pulsar, output, options.text, dump))
                print(f" {kl:.4f} | {seconds:.0f} |", end="", flush=True)
            print()


if __name__ == "__main__":
    main()
