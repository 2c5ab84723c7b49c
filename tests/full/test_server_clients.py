"""The official `openai` and `anthropic` packages, and nginx, against a server running Granite."""

import shutil
import socket
import subprocess
import unittest

import anthropic
import openai
import pydantic

import harness
import serving
from serving import WEATHER, wait_for

# Without a system message Granite's template writes today's date, and answers would vary with it.
SYSTEM = {"role": "system", "content": "Be brief. Use a tool when one helps."}
FRANCE = [SYSTEM, {"role": "user", "content": "What is the capital of France?"}]
ASK_WEATHER = [SYSTEM, {"role": "user", "content": "What is the weather in Paris right now?"}]
REPORT = '{"temperature_celsius": 17, "sky": "rain"}'
KEY = "sesame"
NGINX = shutil.which("nginx") or shutil.which("/usr/sbin/nginx")


class Capital(pydantic.BaseModel):
    city: str
    on_the_coast: bool


class GraniteCase(harness.TestCase):
    def setUp(self):
        options = "--api-key", KEY, "--temp", 0, "--ctx", 2048, "--no-warm"
        self.server = serving.Server(self, harness.GRANITE_Q8_0, *options)


class OpenAi(GraniteCase):
    def setUp(self):
        super().setUp()
        # Strict validation holds every response and event to the package's own types.
        self.client = openai.OpenAI(
            base_url=f"{self.server.url}/v1", api_key=KEY, _strict_response_validation=True
        )
        self.addCleanup(self.client.close)
        self.usual = {"model": self.client.models.list().data[0].id}

    def test_chat_and_completions(self):
        chat = self.client.chat.completions
        request = self.usual | {"messages": FRANCE, "max_tokens": 40}
        whole = chat.create(**request, logprobs=True, top_logprobs=2).choices[0]
        self.assertIn("Paris", whole.message.content)
        self.assertEqual("".join(t.token for t in whole.logprobs.content), whole.message.content)
        with chat.stream(**request, stream_options={"include_usage": True}) as stream:
            streamed = stream.get_final_completion()
        self.assertIn("Paris", streamed.choices[0].message.content)
        self.assertGreater(streamed.usage.prompt_tokens_details.cached_tokens, 0)

        parsed = chat.parse(**self.usual, messages=FRANCE, response_format=Capital, max_tokens=60)
        self.assertIn("Paris", parsed.choices[0].message.parsed.city)
        counting = self.client.completions.create(**self.usual, prompt="1, 2, 3,", stop=", 6")
        self.assertEqual(counting.choices[0].text, " 4, 5")

    def test_errors_are_the_packages_own(self):
        with self.assertRaises(openai.AuthenticationError):
            self.client.with_options(api_key="wrong").models.list()
        with self.assertRaises(openai.BadRequestError) as caught:
            self.client.completions.create(**self.usual, prompt="word " * 3000, stream=True)
        self.assertEqual(caught.exception.code, "context_length_exceeded")

    def test_a_tool_round_trip_in_chat(self):
        chat = self.client.chat.completions
        request = self.usual | {
            "tools": [{"type": "function", "function": WEATHER}],
            "max_tokens": 60,
        }
        message = chat.create(**request, messages=ASK_WEATHER).choices[0].message
        (call,) = message.tool_calls
        self.assertIn("Paris", call.function.arguments)
        result = {"role": "tool", "tool_call_id": call.id, "content": REPORT}
        chunks = chat.create(**request, messages=[*ASK_WEATHER, message, result], stream=True)
        self.assertIn("17", "".join(chunk.choices[0].delta.content or "" for chunk in chunks))

    def test_beside_a_schema_it_calls_the_tool_and_then_answers(self):
        chat, schema = self.client.chat.completions, Capital.model_json_schema()
        request = self.usual | {
            "tools": [{"type": "function", "function": WEATHER}],
            "response_format": {"type": "json_schema", "schema": schema},
            "max_tokens": 60,
        }
        message = chat.create(**request, messages=ASK_WEATHER).choices[0].message
        (call,) = message.tool_calls
        self.assertEqual(call.function.arguments, '{"city": "Paris"}')
        result = {"role": "tool", "tool_call_id": call.id, "content": REPORT}
        reply = chat.create(**request, messages=[*ASK_WEATHER, message, result])
        Capital.model_validate_json(reply.choices[0].message.content)

    def test_a_tool_round_trip_in_responses(self):
        tools = [{"type": "function", "strict": False, **WEATHER}]
        request = self.usual | {"tools": tools, "max_output_tokens": 60}
        (call,) = self.client.responses.create(**request, input=ASK_WEATHER).output
        self.assertIn("Paris", call.arguments)
        result = {"type": "function_call_output", "call_id": call.call_id, "output": REPORT}
        with self.client.responses.stream(**request, input=[*ASK_WEATHER, call, result]) as stream:
            text = "".join(e.delta for e in stream if e.type == "response.output_text.delta")
        self.assertIn("17", text)

    def test_ten_turns_prefill_each_turn_once(self):
        messages, known = [SYSTEM], 0
        for turn in range(10):
            messages.append({"role": "user", "content": f"What is {turn} + 1? Answer briefly."})
            reply = self.client.chat.completions.create(
                **self.usual, messages=messages, max_tokens=16
            )
            self.assertEqual(reply.usage.prompt_tokens_details.cached_tokens, known, turn)
            messages.append(reply.choices[0].message)
            known = reply.usage.total_tokens - 1


class Anthropic(GraniteCase):
    def setUp(self):
        super().setUp()
        self.client = anthropic.Anthropic(
            base_url=self.server.url, api_key=KEY, _strict_response_validation=True
        )
        self.addCleanup(self.client.close)
        self.usual = {"model": self.client.models.list().data[0].id, "system": SYSTEM["content"]}

    def test_messages_counts_and_errors(self):
        request = self.usual | {"messages": FRANCE[1:]}
        message = self.client.messages.create(**request, max_tokens=12)
        self.assertIn("Paris", message.content[0].text)
        counted = self.client.messages.count_tokens(**request)
        self.assertEqual(counted.input_tokens, message.usage.input_tokens)
        long = [{"role": "user", "content": "word " * 3000}]
        with self.assertRaisesRegex(anthropic.BadRequestError, "prompt is too long"):
            self.client.messages.create(**self.usual, messages=long, max_tokens=1)

    def test_a_streamed_tool_round_trip(self):
        tool = {key.replace("parameters", "input_schema"): value for key, value in WEATHER.items()}
        request = self.usual | {"tools": [tool], "max_tokens": 60}
        question = ASK_WEATHER[1:]
        with self.client.messages.stream(**request, messages=question) as stream:
            message = stream.get_final_message()
        (call,) = message.content
        self.assertEqual((message.stop_reason, call.input), ("tool_use", {"city": "Paris"}))
        result = {"type": "tool_result", "tool_use_id": call.id, "content": REPORT}
        turns = [{"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
        with self.client.messages.stream(**request, messages=question + turns) as stream:
            self.assertIn("17", stream.get_final_text())


@unittest.skipUnless(NGINX, "nginx is not installed")
class BehindNginx(serving.TestCase):
    def start_nginx(self, servers):
        """Runs the configuration that docs/server.md gives, on other ports."""
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        site = (harness.ROOT / "docs/server.md").read_text().split("```nginx")[1].split("```")[0]
        for documented, actual in (8080, port), (11435, servers[0].port), (11436, servers[1].port):
            site = site.replace(f":{documented}", f":{actual}")
        kinds = "client_body", "proxy", "fastcgi", "uwsgi", "scgi"
        paths = "".join(f"{kind}_temp_path {kind};" for kind in kinds)
        process = "daemon off; master_process off; pid pid; events {}"
        (self.scratch / "conf").write_text(f"{process} http {{ access_log off; {paths} {site} }}")
        nginx = subprocess.Popen([NGINX, "-p", self.scratch, "-c", "conf", "-e", "errors"])
        self.addCleanup(nginx.wait)
        self.addCleanup(nginx.terminate)
        wait_for((self.scratch / "pid").exists)
        return f"http://127.0.0.1:{port}/v1"

    def test_two_instances_share_streams_and_one_may_stop(self):
        first = self.serve("--ctx", 200_000)
        second = serving.Server(
            self, self.scratch / "scripted.gguf", "--ctx", 200_000, "--threads", 1
        )
        client = openai.OpenAI(
            base_url=self.start_nginx([first, second]), api_key="-", max_retries=0
        )
        self.addCleanup(client.close)
        request = {"model": "any", "messages": FRANCE}

        def stream_until_closed(session):
            options = {"extra_body": {"ignore_eos": True}, "extra_headers": {"X-Session": session}}
            with client.chat.completions.create(**request, stream=True, **options) as endless:
                next(chunk for chunk in endless if chunk.choices[0].delta.content)
            for server in first, second:
                server.wait_until(running=0)
            return [server.json("/stats")["totals"]["cancelled"] for server in (first, second)]

        stream_until_closed("same")
        self.assertEqual(sorted(stream_until_closed("same")), [0, 2])
        self.assertTrue(any(all(stream_until_closed(f"{session}")) for session in range(40)))
        first.stop()
        for _ in range(4):
            self.assertEqual(
                client.chat.completions.create(**request).choices[0].finish_reason, "stop"
            )
