"""A minute of badly behaved clients, on the loopback address."""

import contextlib
import json
import random
import re
import socket
import threading
import time
from pathlib import Path

import serving
from serving import CHAT, ENDLESS

CLIENTS = 64
SECONDS = 60


def misbehave(port, seed, stop):
    rng = random.Random(seed)
    body = json.dumps(ENDLESS | {"stream": seed % 2 == 0, "padding": "x" * 20_000})
    request = f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
    while not stop.is_set():
        cut = request[: rng.randrange(len(request))]
        data = rng.choice(
            [b"", request[:40], cut, cut + rng.randbytes(30_000), rng.randbytes(999), request]
        )
        with (
            contextlib.suppress(OSError),
            socket.create_connection(("127.0.0.1", port), 20) as client,
        ):
            client.sendall(data)
            stop.wait(12 if data != request and rng.random() < 0.03 else rng.random() / 2)


class Load(serving.TestCase):
    def test_the_server_keeps_answering_and_its_memory_stays_flat(self):
        server = self.serve("--ctx", 512)
        status, stop = Path(f"/proc/{server.process.pid}/status"), threading.Event()

        def measure(name):
            return int(re.search(rf"{name}:\s+(\d+)", status.read_text())[1])

        server.chat(ignore_eos=True)
        threads = measure("Threads")
        self.addCleanup(stop.set)
        for seed in range(CLIENTS):
            threading.Thread(target=misbehave, args=(server.port, seed, stop)).start()
        resident_kib = []
        for _ in range(SECONDS):
            time.sleep(1)
            server.fetch("/health")
            resident_kib.append(measure("VmRSS"))
        stop.set()

        early, late = resident_kib[: SECONDS // 3], resident_kib[SECONDS // 3 :]
        self.assertLess(max(late) - max(early), 4096, resident_kib)
        serving.wait_for(lambda: measure("Threads") <= threads)
        self.assertEqual(server.chat()["choices"][0]["message"]["content"], "Grüße, world!")
        self.assertGreater(server.json("/stats")["totals"]["refused"], 1000)
