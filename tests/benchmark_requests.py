"""The rows of benchmark.py that send requests: to a server, timed from outside, or as a batch."""

import contextlib
import itertools
import json
import random
import re
import selectors
import socket
import statistics
import subprocess
import tempfile
import time
import urllib.request
from dataclasses import dataclass, field
from pathlib import Path

from harness import BINARY

PROMPT, SHORT, CONVERSATION = 32, 16, 28_000
PLAIN = ["--no-warm", "--ngram", 0, "--no-mtp"]
_seeds = itertools.count(1)


def tokens(count):
    """Ids that every model here has, and that no other call returns."""
    return random.Random(next(_seeds)).choices(range(1000, 30_000), k=count)


def completion(prompt, decode):
    """The first token comes with the prompt."""
    sampling = {"temperature": 1, "seed": next(_seeds), "ignore_eos": True}
    return {"prompt": prompt, "max_tokens": decode + 1, **sampling}


@contextlib.contextmanager
def server(model, settings):
    """Gives the port of a `pulsar serve` that starts with no census and leaves none."""
    command = [*map(str, [BINARY, "serve", "-m", model, "--port", 0, *PLAIN, *settings])]
    with tempfile.NamedTemporaryFile() as log, subprocess.Popen(command, stderr=log) as process:
        try:
            while not (port := re.search(r"127.0.0.1:(\d+) ", Path(log.name).read_text())):
                if process.poll() is not None:
                    raise SystemExit(f"failed: {' '.join(command)}")
                time.sleep(0.1)
            yield int(port[1])
        except BaseException:
            print(Path(log.name).read_text()[-2000:])
            raise
        finally:
            process.kill()


def fetch(port, path, body=None):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"http://127.0.0.1:{port}{path}", body and json.dumps(body).encode()) as reply:
        return json.load(reply)


def await_preload(port):
    before = None
    while before != (before := fetch(port, "/stats")["experts"]["disk_read_bytes"]):
        time.sleep(0.5)


def decode_rate(port, streams, decode):
    """Tokens a second in all, from when the last stream starts to when the first one ends."""
    selector, logs = selectors.DefaultSelector(), [[] for _ in range(streams)]
    for log in logs:
        body = json.dumps(completion(tokens(PROMPT), decode) | {"stream": True})
        connection = socket.create_connection(("127.0.0.1", port))
        head = f"POST /v1/completions HTTP/1.0\r\nHost: localhost\r\nContent-Length: {len(body)}"
        connection.sendall(f"{head}\r\n\r\n{body}".encode())
        selector.register(connection, selectors.EVENT_READ, log)
    # Nothing is parsed until all have ended.
    while selector.get_map():
        for key, _ in selector.select():
            if data := key.fileobj.recv(1 << 16):
                key.data.append((time.monotonic(), data))
            else:
                selector.unregister(key.fileobj)
                key.fileobj.close()

    arrivals = []
    for log in logs:
        text = b"".join(data for _, data in log)
        if f'"completion_tokens":{decode + 1},'.encode() not in text.replace(b" ", b""):
            raise SystemExit(f"a stream failed: {text[-500:]}")
        arrivals.append([at for at, data in log for _ in range(data.count(b"data: {"))][:-1])
    start, end = max(times[0] for times in arrivals), min(times[-1] for times in arrivals)
    if end <= start:
        raise SystemExit(f"the {streams} streams never ran together")
    # A token that ends inside a character has no event, so each stream's events are scaled.
    shares = [sum(start < at <= end for at in times) / (len(times) - 1) for times in arrivals]
    return decode * sum(shares) / (end - start)


def batch(model, settings, requests, prompt, decode):
    """The totals of a `pulsar batch` of short requests, with the time from launch to exit."""
    with tempfile.TemporaryDirectory() as folder:
        lines, results = Path(folder, "in.jsonl"), Path(folder, "out.jsonl")
        bodies = [completion(tokens(prompt), decode) for _ in range(requests)]
        lines.write_text(
            "".join(json.dumps({"url": "/v1/completions", "body": body}) + "\n" for body in bodies)
        )
        command = [BINARY, "batch", "-m", model, "-i", lines, "-o", results, *PLAIN, "--json"]
        started = time.monotonic()
        totals = json.loads(subprocess.check_output([*map(str, command + settings)]))
    if totals["generated_tokens"] != requests * (decode + 1):
        raise SystemExit(f"the batch failed: {totals}")
    return totals | {"wall_s": time.monotonic() - started}


@dataclass
class Row:
    name: str
    shape: list
    settings: list = field(default_factory=list)

    def show(self, text):
        print(f"{self.name:18} {text}", flush=True)


@dataclass
class Streams(Row):
    counts: tuple = (1,)
    decode: int = 256
    llama: list = None
    slow: bool = False
    """Whether one run must do."""

    def measure(self, model, repeat, llama_program):
        runs, ours, llama = 1 if self.slow else repeat, {}, {}
        with server(model, [*self.settings, "--parallel", max(self.counts)]) as port:
            for count in self.counts:
                prompts = [tokens(PROMPT) for _ in range(count)]
                fetch(port, "/v1/completions", completion(prompts, SHORT))
                await_preload(port)
                rates = [decode_rate(port, count, self.decode) for _ in range(runs)]
                ours[count] = statistics.median(rates)
        if llama_program and self.llama:
            llama = self.measure_llama(model, runs, llama_program)
        for count, rate in ours.items():
            peer = f", llama.cpp {llama[count]:.1f} ({rate / llama[count]:.2f}x)" if llama else ""
            gain = rate / ours[self.counts[0]]
            self.show(f"{count:3} streams {rate:8.1f} tok/s, {gain:.2f}x one stream{peer}")
        return {"streams": ours, "llama": llama}

    def measure_llama(self, model, runs, program):
        # The first run warms up.
        counts = ",".join(map(str, [1, *self.counts * runs]))
        context = max(self.counts) * (PROMPT + self.decode + 256)
        sizes = ["-npp", PROMPT, "-ntg", self.decode, "-npl", counts, "-c", context, "-b", 4096]
        command = [program, "-m", model, *self.llama, *sizes, "--output-format", "jsonl"]
        lines = subprocess.run([*map(str, command)], stdout=subprocess.PIPE).stdout.splitlines()
        rows = [json.loads(line) for line in lines if line.startswith(b"{")][1:]
        rates = {n: [row["speed_tg"] for row in rows if row["pl"] == n] for n in self.counts}
        if not all(rates.values()):
            self.show("llama.cpp gave no figure")
            return {}
        return {count: statistics.median(own) for count, own in rates.items()}


class BatchSpeed(Row):
    def measure(self, model, *_):
        with server(model, self.settings) as port:
            fetch(port, "/v1/completions", completion(tokens(1), SHORT))
            await_preload(port)
            alone = decode_rate(port, 1, 64)
        totals = batch(model, self.settings, 512, PROMPT, 6)
        decode, prefill = (totals[kind]["tokens_per_s"] for kind in ("decode", "prefill"))
        self.show(
            f"one stream {alone:.1f} tok/s; 512 requests, {totals['parallel']} at once, decode "
            f"{decode:.1f} ({decode / alone:.2f}x), prefill {prefill:.1f}, {totals['wall_s']:.0f} s"
        )
        return {"one_stream": alone, "batch": totals}


class BatchBytes(Row):
    def measure(self, model, *_):
        runs = [batch(model, self.settings, requests, SHORT, SHORT) for requests in (1, 64)]
        one, many = (run["disk_read_bytes"] for run in runs)
        self.show(f"one request reads {one / 1e9:.2f} GB, 64 {many / 1e9:.2f} ({many / one:.2f}x)")
        return {"disk_read_bytes": {1: one, 64: many}}


class SideRequest(Row):
    def measure(self, model, repeat, _):
        def first_token_s(prompt):
            started = time.monotonic()
            fetch(port, "/v1/completions", completion(prompt, 0))
            return time.monotonic() - started

        conversation, rounds = tokens(CONVERSATION), []
        with server(model, self.settings) as port:
            first_token_s(conversation)
            for _ in range(repeat + 1):
                conversation += tokens(SHORT)
                rounds.append([first_token_s(tokens(PROMPT)), first_token_s(conversation)])
        # The first round warms up.
        beside, back = map(statistics.median, zip(*rounds[1:], strict=True))
        self.show(f"beside {CONVERSATION} tokens {beside:.3f} s, going back {back:.3f} s")
        return {"beside_s": beside, "going_back_s": back}
