"""What the server's tests share: a model that follows a script, a running server, a client."""

import http.client
import json
import re
import socket
import subprocess
import tempfile
import time

import numpy as np

import harness
from conformance.architectures.qwen3moe import Qwen3Moe
from conformance.formats import F32
from conformance.gguf_writer import Tensor, write_model

PATIENCE_SECONDS = 120
CHAT = "/v1/chat/completions"
HELLO = [{"role": "user", "content": "Hello"}]
ENDLESS = {"messages": HELLO, "ignore_eos": True}
WEATHER = {
    "name": "get_weather",
    "description": "Get the current weather in a city",
    "parameters": {
        "type": "object",
        "properties": {"city": {"type": "string", "maxLength": 20}},
        "required": ["city"],
    },
}
TEMPLATE = """\
{% if tools %}
<|im_start|>system
Call these in <tool_call> tags: {{ tools | tojson }}<|im_end|>
{% endif %}
{% for message in messages %}
<|im_start|>{{ message.role }}
{% if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}
{{ message.content }}
{%- for call in message.tool_calls or [] %}
<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>
{%- endfor %}<|im_end|>
{% endfor %}
<|im_start|>assistant
{% if enable_thinking is false %}<think></think>{% endif %}
"""
_CONTROL, _USER_DEFINED = 3, 4


def scripted_model(path, script, controls=()):
    """Writes a small MoE model that answers any prompt with `script`, a token for each string.

    `controls` are the places in it of control tokens.
    A token's embedding is one large coordinate, which the random layers barely disturb, and the
    output matrix leads from each coordinate to the next token of the script.
    """
    width, plain = 64, 320
    size = plain + len(script)
    recipe = Qwen3Moe(
        layers=2, width=width, heads=1, kv_heads=1, head_dim=64, expert_width=64, context=1 << 20
    )
    weights = recipe.build("scripted", {})
    metadata = weights.metadata
    metadata["tokenizer.ggml.tokens"] += script
    metadata["tokenizer.ggml.token_type"] += [
        _CONTROL if place in controls else _USER_DEFINED for place in range(len(script))
    ]
    metadata["tokenizer.chat_template"] = TEMPLATE
    states = [0] * plain + list(range(1, len(script) + 1))
    embedding = 100 * np.eye(width, dtype=np.float32)[states]
    output = np.zeros((size, width), np.float32)
    following = [*range(plain, size), metadata["tokenizer.ggml.eos_token_id"]]
    output[following, range(len(following))] = 8
    if len(script) - 1 in controls:  # Where `min_tokens` forbids the end, it repeats in silence.
        output[-1, len(script)] = 4
    for name, matrix in ("token_embd", embedding), ("output", output):
        weights.add(f"{name}.weight", Tensor((width, size), F32, F32.encode(matrix.ravel())))
    write_model([path], metadata, weights.tensors)
    return path


def wait_for(condition):
    """The first true value of `condition()`."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (value := condition()):
        assert time.monotonic() < deadline, "still waiting"
        time.sleep(0.02)
    return value


def parse_events(text):
    """The data of server-sent events. An event's name must be its type."""
    events = []
    for name, data in re.findall(r"^(?:event: (.*)\n)?data: (.*)\n\n", text, re.MULTILINE):
        events.append(data if data == "[DONE]" else json.loads(data))
        assert not name or events[-1]["type"] == name
    return events


class Server:
    """`pulsar serve` on a free port of the loopback address, until the test ends."""

    def __init__(self, test, model, *arguments, env=None):
        self.test = test
        self.log_file = tempfile.NamedTemporaryFile(dir=test.scratch)  # noqa: SIM115 (see cleanup)
        command = [harness.BINARY, "serve", "-m", model, "--port", 0, *arguments]
        self.process = subprocess.Popen(
            list(map(str, command)), env=test.environment(env), stderr=self.log_file
        )
        test.addCleanup(self.log_file.close)
        test.addCleanup(self.process.wait)
        test.addCleanup(self.process.kill)
        wait_for(lambda: self.process.poll() is not None or "Listening" in self.log())
        test.assertIsNone(self.process.poll(), self.log())
        self.url, port = re.search(r"(http://127.0.0.1:(\d+))", self.log()).groups()
        self.port = int(port)

    def log(self):
        with open(self.log_file.name) as file:
            return file.read()

    def stop(self):
        self.process.terminate()
        self.test.assertEqual(self.process.wait(PATIENCE_SECONDS), 0, self.log())

    def connect(self):
        connection = socket.create_connection(("127.0.0.1", self.port), PATIENCE_SECONDS)
        self.test.addCleanup(connection.close)
        return connection

    def send(self, path, body=None, headers=None, method=None):
        """Sends a request, and returns the connection without waiting for an answer."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, PATIENCE_SECONDS)
        self.test.addCleanup(connection.close)
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        connection.request(method or ("GET" if body is None else "POST"), path, data, headers or {})
        return connection

    def fetch(self, path, body=None, status=200, **options):
        """The response, with its `text`."""
        connection = self.send(path, body, **options)
        response = connection.getresponse()
        response.text = response.read().decode()
        connection.close()
        self.test.assertEqual(response.status, status, response.text)
        return response

    def json(self, path, body=None, **options):
        return json.loads(self.fetch(path, body, **options).text)

    def events(self, path, body):
        return parse_events(self.fetch(path, body | {"stream": True}).text)

    def chat(self, messages=HELLO, **fields):
        return self.json(CHAT, {"messages": messages, **fields})

    def wait_until(self, **wanted):
        """Waits for `/stats` to have these values."""
        wait_for(lambda: wanted.items() <= self.json("/stats").items())


class TestCase(harness.TestCase):
    def serve(self, *arguments, script=("Gr", "üße,", " wor", "ld!"), controls=(), **options):
        model = scripted_model(self.scratch / "scripted.gguf", list(script), controls)
        return Server(self, model, "--threads", 1, *arguments, **options)
