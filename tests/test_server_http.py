"""The server's HTTP, its access checks, its limits and its queue."""

import http.client
import json
import os
import re

import serving
from serving import CHAT, ENDLESS, HELLO, parse_events, wait_for

BODY = json.dumps({"messages": HELLO}).encode()
POST = f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\n".encode()
HEALTH = b"GET /health HTTP/1.1\r\nHost: localhost\r\n"
LARGE_CONTEXT = ("--ctx", 200_000)
ONE_AT_A_TIME = ("--parallel", 1)
LONG_PROMPT = {"prompt": [1 + at % 200 for at in range(150_000)], "stream": True}


def read_response(connection):
    response = http.client.HTTPResponse(connection)
    response.begin()
    response.text = response.read().decode()
    return response


def read_to_end(connection):
    with connection.makefile("rb") as file:
        return file.read()


class Protocol(serving.TestCase):
    def test_one_connection_carries_chunked_continued_and_streamed_requests(self):
        connection = self.serve().connect()
        chunks = b"".join(b"1\r\n%c\r\n" % byte for byte in BODY)
        connection.sendall(POST + b"Transfer-Encoding: chunked\r\n\r\n" + chunks + b"0\r\n\r\n")
        self.assertIn("Grüße, world!", read_response(connection).text)

        body = json.dumps({"messages": HELLO, "stream": True}).encode()
        connection.sendall(POST + b"Expect: 100-continue\r\nContent-Length: %d\r\n\r\n" % len(body))
        self.assertEqual(connection.recv(100), b"HTTP/1.1 100 Continue\r\n\r\n")
        connection.sendall(body)
        self.assertEqual(parse_events(read_response(connection).text)[-1], "[DONE]")

        connection.sendall(HEALTH + b"\r\n" + HEALTH + b"Connection: close\r\n\r\n")
        self.assertEqual(read_to_end(connection).count(b"HTTP/1.1 200"), 2)

    def test_an_http_1_0_stream_is_not_chunked(self):
        connection = self.serve().connect()
        body = json.dumps({"messages": HELLO, "stream": True})
        connection.sendall(f"POST {CHAT} HTTP/1.0\nContent-Length: {len(body)}\n\n{body}".encode())
        self.assertTrue(read_to_end(connection).endswith(b"}\n\ndata: [DONE]\n\n"))

    def test_routes_say_what_they_take(self):
        server = self.serve()
        self.assertEqual(server.json("/health?from=proxy"), {"status": "ok"})
        self.assertEqual(server.fetch("/", method="HEAD").text, "")
        self.assertEqual(server.fetch(CHAT, status=405).headers["Allow"], "POST")
        self.assertIn("/v1/nothing", server.json("/v1/nothing", status=404)["error"]["message"])
        (model,) = server.json("/v1/models")["data"]
        self.assertEqual(server.json("/v1/models/scripted"), model)

    def test_stats_and_metrics_count_the_work(self):
        server = self.serve()
        usage = server.chat()["usage"]
        server.wait_until(running=0)
        metrics = dict(re.findall(r"^pulsar_(\w+) (\S+)$", server.fetch("/metrics").text, re.M))
        self.assertEqual(int(metrics["generated_tokens_total"]), usage["completion_tokens"])
        self.assertEqual(server.json("/stats")["totals"]["prompt_tokens"], usage["prompt_tokens"])
        layers = server.json("/stats/experts")["layers"]
        self.assertEqual([len(layer["tiers"]) for layer in layers], [8, 8])
        self.assertEqual(sum(layers[0]["picks"]), 3 * (usage["total_tokens"] - 1))

    def test_a_port_in_use_is_one_clear_error(self):
        port = self.serve().port
        error = self.refusal("serve", "-m", self.scratch / "scripted.gguf", "--port", port)
        self.assertIn("--port", error)


class Access(serving.TestCase):
    def test_the_key_guards_all_but_the_page_and_health(self):
        server = self.serve("--api-key", "sesame")
        for path in "/", "/health":
            server.fetch(path)
        for path in "/stats", "/stats/experts", "/metrics", "/v1/models":
            server.fetch(path, status=401)
        for wrong in "", "sesam", "sesamesesame":
            server.fetch(CHAT, BODY, headers={"x-api-key": wrong}, status=401)
        server.fetch(CHAT, BODY, headers={"Authorization": "Bearer sesame"})
        server.fetch(CHAT, BODY, headers={"x-api-key": "sesame"})

    def test_only_allowed_names_and_sites_get_through(self):
        server = self.serve("--allow-host", "llm.test", "--allow-origin", "https://app.test")
        for host in "localhost", "[::1]:80", "LLM.test:8080":
            server.fetch(CHAT, BODY, headers={"Host": host, "Origin": f"http://{host}"})
        for host in "other.test", "localhost.other.test", "127.0.0.1.other.test":
            server.fetch(CHAT, BODY, headers={"Host": host}, status=403)
        for origin in "https://other.test", "null", "http://127.0.0.1:1", "http://app.test":
            server.fetch(CHAT, BODY, headers={"Origin": origin}, status=403)
        asking = {"Origin": "https://app.test", "Access-Control-Request-Headers": "x-api-key"}
        headers = server.fetch(CHAT, method="OPTIONS", headers=asking).headers
        self.assertEqual(headers["Access-Control-Allow-Origin"], "https://app.test")
        self.assertEqual(headers["Access-Control-Allow-Headers"], "x-api-key")


class Limits(serving.TestCase):
    def test_what_is_over_a_limit_is_refused_before_it_has_all_arrived(self):
        server = self.serve()
        for request, status in [
            (POST + b"X: " + b"x" * 40_000, 431),
            (POST + b"X: y\r\n" * 200, 431),
            (POST + b"Expect: 100-continue\r\nContent-Length: 9000000\r\n\r\n", 413),
            (POST + b"Transfer-Encoding: chunked\r\n\r\n900000\r\n", 413),
            (b"\x16\x03\x01 junk\r\n", 400),
        ]:
            connection = server.connect()
            connection.sendall(request)
            self.assertTrue(read_to_end(connection).startswith(b"HTTP/1.1 %d" % status))
        for body, cause in (b"[" * 100_000, "nested"), (b"[" + b"0," * 10**6, "values"):
            self.assertIn(cause, server.json(CHAT, body, status=400)["error"]["message"])

    def test_a_prompt_that_is_far_too_long_is_refused_in_little_memory(self):
        server = self.serve("--ctx", 4096)
        nested = {"function": {"name": "f", "arguments": '{"a": [' + "[1]," * 10**6 + "1]}"}}
        long_id = {"role": "assistant", "tool_calls": [{"id": "1" * 100_000}]}
        fields = {f"p{i}": {"type": "string", "pattern": "^(a|b){900}$"} for i in range(20)}
        tools = [
            {"function": {"name": f"t{i}", "parameters": {"properties": fields}}} for i in range(50)
        ]
        for path, request in [
            ("/v1/completions", {"prompt": "a" * 8_000_000}),
            (CHAT, {"messages": [{"role": "user", "content": "a" * 8_000_000}]}),
            (CHAT, {"messages": [{"role": "assistant", "tool_calls": [nested]}]}),
            (CHAT, {"messages": [{"role": "assistant", "tool_calls": [{}] * 200_000}]}),
            (CHAT, {"messages": [long_id] + [{"role": "tool"}] * 2000}),
            (CHAT, {"messages": HELLO, "tools": tools, "tool_choice": "required"}),
        ]:
            error = server.json(path, request, status=400)["error"]
            self.assertEqual(error["code"], "context_length_exceeded")
            with open(f"/proc/{server.process.pid}/status") as status:
                peak_kb = next(int(line.split()[1]) for line in status if "VmHWM" in line)
            self.assertLess(peak_kb, 100_000, str(request)[:100])

    def test_slow_senders_are_cut_off_and_lock_nobody_out(self):
        server = self.serve(*ONE_AT_A_TIME, "--queue", 1)
        for _ in range(130):
            server.connect()
        wait_for(lambda: server.send("/health").getresponse().status == 200)
        slow = [server.connect(), server.connect()]
        slow[0].sendall(POST)
        slow[1].sendall(POST + b"Content-Length: 100\r\n\r\n{")
        self.assertEqual([read_response(connection).status for connection in slow], [408, 408])

    def test_one_connection_too_many_is_told_to_retry(self):
        server = self.serve(*ONE_AT_A_TIME, "--queue", 1)
        for _ in range(130):
            connection = server.connect()
            connection.sendall(POST + b"Expect: 100-continue\r\nContent-Length: 9\r\n\r\n")
            self.assertIn(b"Continue", connection.recv(100))
        self.assertIn("Retry-After", server.fetch("/health", status=503).headers)


class Queue(serving.TestCase):
    def test_a_full_queue_refuses_while_other_routes_answer_and_leavers_free_it(self):
        server = self.serve(*ONE_AT_A_TIME, "--queue", 1, *LARGE_CONTEXT)
        running = server.send(CHAT, ENDLESS)
        server.wait_until(running=1)
        waiting = server.send(CHAT, {"messages": HELLO, "stream": True}).getresponse()
        self.assertIn(b": queued\n", iter(waiting.readline, b""))
        self.assertIn("Retry-After", server.fetch(CHAT, BODY, status=429).headers)
        self.assertGreater(server.json("/v1/messages/count_tokens", BODY)["input_tokens"], 0)

        running.close()
        self.assertEqual(parse_events(waiting.read().decode())[-1], "[DONE]")
        self.assertEqual(server.json("/stats")["totals"]["cancelled"], 1)

    def test_a_retry_goes_on_from_the_prefill_that_was_done(self):
        server = self.serve("--batch", 64, *LARGE_CONTEXT)

        def progress():
            connection = server.send("/v1/completions", LONG_PROMPT)
            try:
                for line in connection.getresponse():
                    if match := re.match(rb": prompt (\d+)/150000", line):
                        yield int(match[1])
            finally:
                connection.close()

        done = next(done for done in progress() if done > 0)
        server.wait_until(running=0)
        self.assertGreaterEqual(next(progress()), done)

    def test_sigterm_ends_every_request_properly_and_saves_the_census(self):
        server = self.serve(*ONE_AT_A_TIME, "--grace", 0, *LARGE_CONTEXT)
        running = server.send(CHAT, ENDLESS | {"stream": True}).getresponse()
        wait_for(lambda: b"wor" in running.readline())
        waiting = server.send(CHAT, BODY)
        server.wait_until(waiting=1)
        server.process.terminate()
        self.assertEqual(waiting.getresponse().status, 503)
        self.assertIn(
            "shutting down", parse_events(running.read().decode())[-2]["error"]["message"]
        )
        self.assertEqual(server.process.wait(), 0)
        self.assertTrue((self.scratch / "scripted.gguf.warm").exists())

    def test_the_running_reply_goes_on_during_its_grace(self):
        server = self.serve("--grace", 3600, *LARGE_CONTEXT)
        running = server.send(CHAT, ENDLESS)
        server.wait_until(running=1)
        server.process.terminate()
        wait_for(lambda: server.send("/health").getresponse().status == 503)
        self.assertIn("Retry-After", server.fetch(CHAT, BODY, status=503).headers)
        generated = server.json("/stats")["latest"]["predicted_n"]
        wait_for(lambda: server.json("/stats")["latest"]["predicted_n"] > generated + 1)
        running.close()
        self.assertEqual(server.process.wait(), 0)

    def test_streams_have_events_while_a_long_call_is_held_back(self):
        script = ("Look.", "<tool_call>", '{"name": "write", "arguments": {"text": "', "<|more|>")
        server = self.serve(*LARGE_CONTEXT, script=script, controls=[3])
        request = ENDLESS | {"input": "Hi", "stream": True, "tools": [{"name": "write"}]}
        request |= {"ignore_eos": False, "min_tokens": 1 << 17}
        for path, heartbeat in ("/v1/responses", b"in_progress"), ("/v1/messages", b"ping"):
            connection = server.send(path, request)
            lines = connection.getresponse()
            next(line for line in lines if b"Look." in line)
            self.assertIn(heartbeat, next(line for line in lines if line.startswith(b"event:")))
            connection.close()

    def test_the_server_ends_once_its_model_has_been_written_to(self):
        server = self.serve(env={"PULSAR_CACHE_GB": 0.00001})
        os.truncate(self.scratch / "scripted.gguf", 4096)
        self.assertEqual(server.json(CHAT, BODY, status=500)["error"]["type"], "server_error")
        self.assertEqual(server.process.wait(serving.PATIENCE_SECONDS), 1)
