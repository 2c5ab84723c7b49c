"""Thousands of requests, from clients on the loopback address or from a file, in flat memory."""

import contextlib
import http.client
import json
import random
import re
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import serving
from serving import CHAT

CLIENTS, REQUESTS = 64, 3000
TEXT = "Grüße, world!"


def request(number):
    """A route and a body. Prompts differ in length, and many share a start."""
    rng = random.Random(number)
    text = rng.choice(["", "Once upon a time. " * 5]) + str(number) * rng.randrange(1, 9)
    messages = [{"role": "user", "content": text}]
    path, body = rng.choice(
        [
            (CHAT, {"messages": messages, "n": rng.choice([1, 1, 3]), "top_logprobs": 2}),
            ("/v1/completions", {"prompt": [text, "Hi"], "temperature": 1, "seed": number}),
            ("/v1/messages", {"messages": messages, "cache_salt": str(number % 3)}),
            ("/v1/responses", {"input": text, "store": False}),
        ]
    )
    return path, body | {"stream": rng.random() < 0.5}


def resident_kib(process):
    return int(re.search(r"VmRSS:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1])


class Many(serving.TestCase):
    def test_clients_that_leave_or_stall_change_no_other_reply(self):
        server = self.serve("--ctx", 512, "--parallel", 16, "--reuse-gb", "2MiB")

        def ask(number):
            (path, body), leaves, stalls = request(number), number % 10 == 3, number % 50 == 7
            if leaves or stalls:
                body |= {"ignore_eos": True, "max_tokens": 400 if leaves else 60}
            client = http.client.HTTPConnection("127.0.0.1", server.port, serving.PATIENCE_SECONDS)
            with contextlib.closing(client):
                client.request("POST", path, json.dumps(body))
                time.sleep(2 if stalls else leaves * random.Random(number).random() / 10)
                if not leaves:
                    response = client.getresponse()
                    text = response.read().decode()
                    self.assertEqual(response.status, 200, text)
                    self.assertIn("ld!" if body["stream"] else TEXT, text)
                    self.assertNotIn('"error":{', text)
            return resident_kib(server.process)

        with ThreadPoolExecutor(CLIENTS) as clients:
            sizes_kib = list(clients.map(ask, range(REQUESTS)))
        early, late = max(sizes_kib[: REQUESTS // 3]), max(sizes_kib[REQUESTS // 3 :])
        self.assertLess(late - early, 4096, sizes_kib[::100])
        server.wait_until(running=0, waiting=0, pool_used_pages=0)
        totals = server.json("/stats")["totals"]
        self.assertEqual([totals["failed"], totals["refused"]], [0, 0])
        self.assertGreater(totals["cancelled"], 0)

    def test_a_batch_ten_times_as_long_takes_no_more_memory(self):
        model = serving.scripted_model(self.scratch / "m.gguf", ["Hi"])

        def peak_bytes(count):
            lines, results = self.scratch / f"{count}.jsonl", self.scratch / f"{count}.out"
            with lines.open("w") as file:
                for number in range(count):
                    body = {"input": str(number), "metadata": {"padding": "x" * 2000}}
                    print(json.dumps({"url": "/v1/responses", "body": body}), file=file)
            files = ["-m", model, "-i", lines, "-o", results]
            totals = self.json("batch", *files, "-t", 1, "--ctx", 512, "--parallel", 32)
            self.assertEqual([totals["requests"], totals["failed"]], [count, 0])
            return totals["memory"]["peak_rss_bytes"]

        self.assertLess(peak_bytes(6000) - peak_bytes(600), 2 << 20)
