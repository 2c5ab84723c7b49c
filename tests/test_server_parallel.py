"""Requests that run together, and requests of several choices."""

import json
import socket

import harness
import serving
from serving import CHAT, ENDLESS, HELLO, wait_for

COMPLETIONS = "/v1/completions"
SAMPLED = {"temperature": 1, "seed": 7, "max_tokens": 6, "ignore_eos": True, "logprobs": 1}


def replies(body):
    return [(choice["text"], choice["logprobs"]) for choice in body["choices"]]


@harness.on_hardware
class RandomModel(harness.TestCase):
    def serve(self, *arguments):
        return serving.Server(self, self.model("qwen3moe"), "-t", 1, "--ctx", 512, *arguments)

    def test_each_choice_has_its_own_seed_and_the_first_is_the_reply_alone(self):
        server, prompts = self.serve("--parallel", 4), [[5, 90, 17], [5, 90, 33, 2]]
        body = server.json(COMPLETIONS, SAMPLED | {"prompt": prompts, "n": 3})
        self.assertEqual([choice["index"] for choice in body["choices"]], list(range(6)))
        self.assertEqual(len({str(reply) for reply in replies(body)}), 6)
        alone = [replies(server.json(COMPLETIONS, SAMPLED | {"prompt": p}))[0] for p in prompts]
        self.assertEqual(replies(body)[::3], alone)
        usage = body["usage"]
        self.assertEqual([usage["prompt_tokens"], usage["completion_tokens"]], [7, 36])

        options = {"prompt": prompts, "n": 3, "stream_options": {"include_usage": True}}
        *chunks, last, done = server.events(COMPLETIONS, SAMPLED | options)
        self.assertEqual([last["usage"]["total_tokens"], last["choices"], done], [43, [], "[DONE]"])
        for whole in body["choices"]:
            own = [c for chunk in chunks for c in chunk["choices"] if c["index"] == whole["index"]]
            self.assertEqual("".join(choice["text"] for choice in own), whole["text"])
            self.assertEqual([c["finish_reason"] for c in own if c["finish_reason"]], ["length"])
            offsets = [at for c in own if c["logprobs"] for at in c["logprobs"]["text_offset"]]
            self.assertEqual(offsets, whole["logprobs"]["text_offset"])

    def test_requests_with_different_salts_share_nothing(self):
        server, request = self.serve(), {"prompt": list(range(1, 40)), "max_tokens": 1}
        usages = [server.json(COMPLETIONS, request | {"cache_salt": s})["usage"] for s in "aba"]
        cached = [usage["prompt_tokens_details"]["cached_tokens"] for usage in usages]
        self.assertEqual(cached, [0, 0, 38])


class Together(serving.TestCase):
    def test_a_chat_has_choices_and_the_other_apis_refuse_them(self):
        server = self.serve()
        texts = [choice["message"]["content"] for choice in server.chat(n=3)["choices"]]
        self.assertEqual(texts, ["Grüße, world!"] * 3)
        *chunks, _ = server.events(CHAT, {"messages": HELLO, "n": 2})
        self.assertEqual([bool(chunk.get("usage")) for chunk in chunks], [False] * 11 + [True])
        for path, fields in ("/v1/messages", {"n": 2}), (CHAT, {"n": 2, "best_of": 3}):
            server.fetch(path, {"messages": HELLO} | fields, status=400)

    def test_a_stalled_reader_and_a_leaver_leave_the_others_untouched(self):
        server = self.serve("--parallel", 3, "--queue", 0, "--ctx", 200_000)
        body = json.dumps(ENDLESS | {"stream": True, "top_logprobs": 20}).encode()
        stalled = server.connect()
        stalled.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        head = f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
        stalled.sendall(head.encode() + body)
        leaver, stayer = (server.send(CHAT, ENDLESS | {"stream": True}) for _ in range(2))
        server.wait_until(running=3, waiting=0)
        server.fetch(CHAT, {"messages": HELLO}, status=429)
        self.assertGreater(server.json("/stats")["pool_used_pages"], 0)

        leaver.close()
        server.wait_until(running=2)
        self.assertEqual(server.chat()["choices"][0]["message"]["content"], "Grüße, world!")
        lines = stayer.getresponse()
        wait_for(lambda: b"wor" in lines.readline())
        stats = server.json("/stats")
        self.assertEqual([stats["running"], stats["totals"]["cancelled"]], [2, 1])

    def test_statistics_count_those_that_wait_and_their_waits(self):
        server = self.serve("--parallel", 2, "--ctx", 200_000)
        running = server.send(CHAT, ENDLESS | {"n": 2})
        server.wait_until(parallel=2, running=2)
        waiting = [server.send(CHAT, {"messages": HELLO}) for _ in range(200)]
        server.wait_until(running=2, waiting=200)
        running.close()
        self.assertEqual({connection.getresponse().status for connection in waiting}, {200})
        metrics = server.fetch("/metrics").text.splitlines()
        for line in "running 0", "waiting 0", "pool_used_pages 0", "completed_total 200":
            self.assertIn(f"pulsar_{line}", metrics)
        self.assertIn('pulsar_time_to_first_token_seconds_bucket{le="+Inf"} 201', metrics)
