#!/usr/bin/env python3
"""Measures every regime of docs/performance.md, and llama.cpp beside it when given its path.

Writes each model into FOLDER, which must be on the disk to be measured, and removes it afterwards.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
from dataclasses import dataclass, field
from pathlib import Path

from benchmark_cpu import BesideIk
from benchmark_defaults import Defaults
from benchmark_drafts import Drafts
from benchmark_drives import Mirrors, Start
from benchmark_pictures import ENCODERS, Picture
from benchmark_requests import BatchBytes, BatchSpeed, SideRequest, Streams, tokens
from harness import BINARY, GRANITE, GRANITE_Q8_0, token_list

GIB = 2**30
PREFILL, DECODE, DEEP, CENSUS_PROMPT = 4096, 256, 32768, 1024
LLAMA_ON_GPU = ["-ngl", 99, "-fa", "on", "-t", len(os.sched_getaffinity(0))]
LLAMA_IN_RAM = [*LLAMA_ON_GPU, "-ub", 4096, "-cmoe", "-lm", "none"]
LLAMA_RESIDENT, LLAMA_ON_CPU = [*LLAMA_ON_GPU, "-ub", 2048], ["-ngl", 0, "-t", 2]
IN_RAM, FROM_DISK = ["--dev-cache-gb", 2], ["--dev-cache-gb", 2, "--cache-gb", 5]
ON_CPU = ["--gpu", "off", "--threads", 2]
# Its n-gram table is read from disk, unless it has so few buckets that it stays in its cache.
QWEN38_CUT = ["qwen3.8-next", "--experts", 16]
GLM_CUT = ["glm-5.2", "--experts", 32]
ON_12_GIB, LITTLE_PINNED = ["--devices", "0:12"], ["--pin-gb", 0.5]
# The cache is what a machine with 32 GB leaves.
ON_16_GB = ["--devices", "0:15", "--ctx", 32768, "--cache-gb", 17]
LLAMA_ON_12_GIB = ["-ngl", 44, *LLAMA_RESIDENT[2:], "-lm", "none"]
# What a user might try by hand.
CHUNKS, SHORT_CONTEXT = [["--batch", 256], ["--batch", 4096]], ["--ctx", 4352, "--parallel", 1]
LANES = [["--cpu", 0], ["--cpu", 1], ["--threads", max(len(os.sched_getaffinity(0)) // 2, 1)]]
SWEEPS = [["--batch", 2048], ["--batch", 8192], ["--stretch", 0]]
NO_OFFLOAD = "--no-mmproj-offload"
LLAMA_CACHE = ["--moe-cache-mib", 2048, "--moe-cache-cpu-share", 0.5]


@dataclass
class Regime:
    name: str
    shape: list
    """What `pulsar synth` takes, or the type of a Granite."""
    settings: list = field(default_factory=list)
    cache_shares: tuple = ()
    """Of the experts: those in VRAM and those in RAM."""
    prefill: int = PREFILL
    decode: int = DECODE
    depth: int = 0
    llama: list = None
    llama_decode: list = field(default_factory=list)
    """Further settings, where decode's best are not prefill's."""
    before_hopper: bool = False
    """Runs the code that older cards get, which needs a build with 80-ptx, as `make` gives."""
    plans_again: bool = False
    """Also asks for the plan once a prompt has left a census, after all timing."""

    def measure(self, model, repeat, llama_program):
        ours, compared = measure_pulsar(self, model, repeat), llama_program and self.llama
        try:
            llama = measure_llama(self, model, repeat, llama_program) if compared else {}
        except (SystemExit, statistics.StatisticsError) as error:
            print(f"llama.cpp gave no figure: {error}")
            llama = {}
        describe(self.name, ours, llama)
        return {**ours, "llama": llama}


def resident(name, *shape, **others):
    return Regime(name, list(shape), llama=LLAMA_RESIDENT, **others)


def without_gpu(kind):
    return Regime(f"cpu-{kind}", [kind], ON_CPU, prefill=256, decode=64, llama=LLAMA_ON_CPU)


def beside_ik(name, *shape):
    """On two threads and, where there are that many, on sixteen."""
    wide = [BesideIk(f"{name}-16", list(shape), threads=16)]
    return [BesideIk(name, list(shape)), *(wide if len(os.sched_getaffinity(0)) >= 16 else [])]


REGIMES = [
    resident("resident", "a3b"),
    resident("before-hopper", "a3b", prefill=0, before_hopper=True),
    resident("prompt-128", "a3b", prefill=128, decode=0),
    resident("prompt-512", "a3b", prefill=512, decode=0),
    resident("prompt-28000", "a3b", prefill=28_000, decode=0),
    resident("deep", "a3b", prefill=0, depth=DEEP),
    Streams("streams", ["a3b"], counts=(1, 4, 16, 64), llama=LLAMA_RESIDENT),
    SideRequest("side-request", ["a3b"]),
    Regime("ram", ["hy3"], IN_RAM, llama=LLAMA_IN_RAM, llama_decode=LLAMA_CACHE),
    Streams("ram-streams", ["hy3"], IN_RAM, (1, 16), 64, LLAMA_IN_RAM + LLAMA_CACHE, slow=True),
    Regime("ram-unpinned", ["hy3"], IN_RAM + LITTLE_PINNED),
    Regime("disk", ["hy3"], FROM_DISK),
    Start("disk-start", ["hy3"], FROM_DISK),
    Regime("disk-16384", ["hy3"], FROM_DISK, prefill=16_384, decode=0),
    Defaults("flags-disk", ["hy3"], [*ON_12_GIB, "--cache-gb", 5], SWEEPS, 16_384, 0),
    Defaults(
        "flags-unpinned", ["hy3"], ON_12_GIB + LITTLE_PINNED, [SHORT_CONTEXT, *LANES], served=True
    ),
    BatchSpeed("disk-batch", ["hy3"], FROM_DISK),
    resident("qwen3.6", "qwen35moe", "--map", "down_exps.=q4_K"),
    Regime("dense-12", ["qwen35"], ON_12_GIB, decode=64, llama=LLAMA_ON_12_GIB),
    Regime("dense-unpinned", ["qwen35"], ON_12_GIB + LITTLE_PINNED, decode=64),
    Defaults("flags-dense", ["qwen35"], ON_12_GIB, CHUNKS + LANES),
    Defaults("flags-served", ["qwen35"], ON_12_GIB, [SHORT_CONTEXT, *CHUNKS], served=True),
    resident("gpt-oss", "gpt-oss"),
    resident("gemma4", "gemma4"),
    resident("nemotron", "nemotron"),
    resident("glm-5.2-resident", "glm-5.2", "--layers", 7),
    Regime("glm-16", GLM_CUT, ON_16_GB, decode=32, depth=28_600, plans_again=True),
    Regime("glm-5.2", ["glm-5.2", "--layers", 7], cache_shares=(0.1, 0.25)),
    resident("v4-resident", "v4", "--layers", 6),
    Regime("v4", ["v4", "--layers", 6], cache_shares=(0.1, 0.25)),
    resident("qwen3.8", *QWEN38_CUT, prefill=8192, decode=128),
    Regime("qwen3.8-table", [*QWEN38_CUT, "--buckets", 2000], prefill=8192, decode=128),
    Regime("qwen3.8-disk", ["qwen3.8-next", "--layers", 12], cache_shares=(0.1, 0.25)),
    resident("glm-5.3", "glm-5.3-flash", "--layers", 16, "--experts", 32),
    Regime("glm-5.3-disk", ["glm-5.3-flash", "--layers", 7], cache_shares=(0.1, 0.25)),
    resident("inkling2-mini", "inkling2-mini"),
    Regime("inkling2-mini-disk", ["inkling2-mini"], cache_shares=(0.1, 0.25)),
    resident("inkling2", "inkling2", "--layers", 12, "--experts", 32),
    Regime("inkling2-disk", ["inkling2", "--layers", 6], cache_shares=(0.1, 0.25)),
    resident("v4.1", "v4.1", "--experts", 16),
    Regime("v4.1-disk", ["v4.1", "--layers", 5], cache_shares=(0.1, 0.25)),
    without_gpu("q8_0"),
    Streams("cpu-streams", ["q8_0"], ON_CPU, (1, 8), 64, LLAMA_ON_CPU),
    BatchBytes("cpu-batch", ["q8_0"], [*ON_CPU, "--cache-gb", 0.15]),
    Drafts("cpu-drafts", ["q8_0"], ["--gpu", "off", "--threads", 1]),
    Mirrors("cpu-mirrors", ["q8_0"], [*ON_CPU, "--cache-gb", 0.15]),
    without_gpu("q4_K"),
    *(Picture(f"see-{name}", name, [], LLAMA_ON_GPU) for name in ENCODERS),
    *(Picture(f"cpu-see-{name}", name, ON_CPU, [*LLAMA_ON_CPU, NO_OFFLOAD]) for name in ENCODERS),
    *beside_ik("ik-q8_0", "q8_0"),
    *beside_ik("ik-q4_K", "a3b", "--layers", 8),
    *beside_ik("ik-iq2_xxs", "a3b", "--layers", 8, "--map", "_exps.=iq2_xxs"),
]


def run(*command, **variables):
    """Returns what a command printed, and its peak resident memory."""
    words, environment = [*map(str, command)], os.environ | variables
    with subprocess.Popen(words, stdout=subprocess.PIPE, env=environment) as process:
        output = process.stdout.read().decode()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"failed: {' '.join(map(str, command))}")
    return output, usage.ru_maxrss * 1024


def write_model(shape, path):
    if shape == ["q8_0"]:
        shutil.copyfile(GRANITE_Q8_0, path)
    elif shape == ["q4_K"]:
        run(BINARY, "quant", "-i", GRANITE, "-o", path, "--default", "q4_K")
    else:
        run(BINARY, "synth", *shape, "-o", path)


def settings_of(regime, model):
    if not regime.cache_shares:
        return regime.settings
    plan = json.loads(run(BINARY, "plan", "-m", model, "--json")[0])
    vram, ram = (share * plan["expert_bytes"] / GIB for share in regime.cache_shares)
    return ["--dev-cache-gb", vram, "--cache-gb", ram]


def measure_pulsar(regime, model, repeat):
    settings = ["-m", model, *settings_of(regime, model), "--json"]
    Path(f"{model}.warm").unlink(missing_ok=True)
    sizes = ["-p", regime.prefill, "-n", regime.decode, "-d", regime.depth, "-r", repeat]
    variables = {"CUDA_FORCE_PTX_JIT": "1"} if regime.before_hopper else {}
    output, peak_bytes = run(BINARY, "bench", *settings, *sizes, **variables)
    planning = [BINARY, "plan", *settings, "-d", regime.depth]
    plans = {"plan": json.loads(run(*planning)[0])}
    if regime.plans_again:
        run(BINARY, *settings, "--tokens", token_list(tokens(CENSUS_PROMPT)), "-n", 1)
        plans["plan_with_census"] = json.loads(run(*planning)[0])
    return {**json.loads(output), "peak_rss_bytes": peak_bytes, **plans}


def measure_llama(regime, model, repeat, program):
    """The medians of `llama-batched-bench`, which also feeds random tokens."""

    def rates(prompts, decode, more):
        # Each length's first run warms up.
        lengths = ",".join(str(prompt) for prompt in prompts for _ in range(repeat + 1))
        sizes = ["-npp", lengths, "-ntg", decode, "-npl", 1, "-c", max(prompts) + decode + 256]
        settings = [*regime.llama, *more, "-b", 4096, "--output-format", "jsonl"]
        variables = {"GGML_CUDA_PDL": "0"} if regime.before_hopper else {}
        output, _ = run(program, "-m", model, *settings, *sizes, **variables)
        rows = [json.loads(line) for line in output.splitlines() if line.startswith("{")]
        return {prompt: [row for row in rows if row["pp"] == prompt][1:] for prompt in prompts}

    short = max(regime.depth, 32)
    if regime.llama_decode:
        runs = rates([short], regime.decode, regime.llama_decode) | rates([regime.prefill], 1, [])
    else:
        prompts = [n for n in [regime.prefill, short if regime.decode else 0] if n]
        runs = rates(prompts, max(regime.decode, 1), [])
    result = {}
    if regime.decode:
        result["decode"] = statistics.median(row["speed_tg"] for row in runs[short])
    if regime.prefill:
        result["prefill"] = statistics.median(row["speed_pp"] for row in runs[regime.prefill])
    return result


def describe(name, ours, llama):
    for kind in ["decode", "prefill"]:
        if test := ours.get(kind):
            rate, other = test["tokens_per_s"], llama.get(kind)
            peer = f"{other:9.1f} {rate / other:5.2f}x" if other else " " * 16
            hits = "/".join(f"{100 * (share or 0):.0f}" for share in test["hit_rates"].values())
            print(f"{name:19}{kind:8}{rate:9.1f}{peer}{test['share_of_limit']:7.0%}{hits:>11}")
    if not ours.get("decode"):
        return
    disk = ours["decode"]["limits_bytes_per_s"].get("disk", 0) / 1e9
    print(
        f"{'':19}append {ours['append_decode_steps']:.1f} steps, "
        f"planned {ours['plan']['decode_tokens_per_s']:.1f} tok/s, "
        f"peak RSS {ours['peak_rss_bytes'] / GIB:.2f} GiB, disk {disk:.2f} GB/s"
    )
    if plan := ours.get("plan_with_census"):
        print(f"{'':19}planned with a census {plan['decode_tokens_per_s']:.1f} tok/s")


def main():
    names = [regime.name for regime in REGIMES]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="takes up to 45 GB at a time")
    parser.add_argument("regimes", nargs="*", help=f"any of {', '.join(names)} (default: all)")
    parser.add_argument("--llama", metavar="PATH", help="llama.cpp's llama-batched-bench")
    parser.add_argument("--ik", metavar="PATH", help="ik_llama.cpp's llama-bench")
    parser.add_argument("--repeat", type=int, default=3, help="runs for each median")
    parser.add_argument("--json", type=Path, metavar="FILE", help="append every figure here")
    parser.add_argument("--keep", action="store_true", help="keep the models for the next run")
    args = parser.parse_intermixed_args()
    if unknown := set(args.regimes) - set(names):
        parser.error(f"no regime is called {', '.join(unknown)}")

    chosen = [regime for regime in REGIMES if regime.name in (args.regimes or names)]
    print(f"{'':27}{'tok/s':>9}{'llama.cpp':>16}{'limit':>7}{'hits %':>11}")
    for regime, following in zip(chosen, [*chosen[1:], None], strict=True):
        # A regime without a shape writes its own files into the folder.
        name = "-".join(map(str, regime.shape or []))
        model = args.folder / (f"benchmark-{name}.gguf" if regime.shape else "")
        if not model.exists():
            write_model(regime.shape, model)
        peer = args.ik if isinstance(regime, BesideIk) else args.llama
        figures = regime.measure(model, args.repeat, peer)
        if args.json:
            with args.json.open("a") as log:
                print(json.dumps({"regime": regime.name, **figures}), file=log)
        if regime.shape and not (args.keep or (following and following.shape == regime.shape)):
            model.unlink()


if __name__ == "__main__":
    main()
