"""Tools and their calls on each route. The forms of calls are tested in src/chat/tests."""

import json

import serving
from serving import CHAT, HELLO

MESSAGES, RESPONSES = "/v1/messages", "/v1/responses"
KEY = 18446744073709551557
FETCH = {"type": "object", "properties": {"key": {"type": "integer"}}, "required": ["key"]}
TOOLS = {
    CHAT: [{"type": "function", "function": {"name": "fetch", "parameters": FETCH}}],
    MESSAGES: [{"name": "fetch", "input_schema": FETCH}],
    RESPONSES: [{"type": "function", "name": "fetch", "parameters": FETCH}],
}


def call(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def ask(server, route, history=HELLO, **fields):
    return server.json(route, {"input" if route == RESPONSES else "messages": history, **fields})


def arguments_in(route, reply):
    if route == MESSAGES:
        return [block["input"] for block in reply["content"] if block["type"] == "tool_use"]
    if route == RESPONSES:
        return [json.loads(item["arguments"]) for item in reply["output"] if "arguments" in item]
    calls = reply["choices"][0]["message"].get("tool_calls", [])
    return [json.loads(call["function"]["arguments"]) for call in calls]


class ToolCalls(serving.TestCase):
    def serve_showing(self, wanted, **options):
        """A server whose template refuses a request unless it is given each wanted text."""
        check = "{{ raise_exception('not shown') if %s not in [messages, tools or 0] | tojson }}"
        template = self.scratch / "template.jinja"
        checks = "".join(check % json.dumps(text) for text in wanted)
        template.write_text("{% if strict %}" + checks + "{% endif %}" + serving.TEMPLATE)
        return self.serve("--template-file", template, **options)

    def assert_shown(self, server, route, history=HELLO, **fields):
        ask(server, route, history, chat_template_kwargs={"strict": True}, max_tokens=1, **fields)

    def test_a_damaged_call_arrives_with_every_digit_unless_a_limit_cuts_it(self):
        opening = f"<toolcall>\n{{'name': 'fetch', 'arguments': {{'key': {KEY}"
        server = self.serve(script=(opening, ",}}", "\n</tool_call>"))
        for route, tools in TOOLS.items():
            self.assertEqual(arguments_in(route, ask(server, route, tools=tools)), [{"key": KEY}])
            self.assertEqual(arguments_in(route, ask(server, route, tools=tools, max_tokens=2)), [])

    def test_a_long_integer_in_the_history_is_shown_exactly(self):
        use = {"type": "tool_use", "id": "1", "name": "fetch", "input": {"key": KEY}}
        result = {"type": "tool_result", "tool_use_id": "1", "content": "ok"}
        turns = [{"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}]
        self.assert_shown(self.serve_showing([str(KEY)]), MESSAGES, HELLO + turns)

    def test_a_call_that_was_only_considered_is_reasoning_and_counts_against_its_budget(self):
        idea = call("fetch", '{"key": 1}')
        server = self.serve(script=("<think>", idea, " No.", " Never.", "</think>", "Shall I?"))
        message = ask(server, CHAT, tools=TOOLS[CHAT])["choices"][0]["message"]
        self.assertNotIn("tool_calls", message)
        self.assertEqual(message["reasoning_content"], idea + " No. Never.")
        reply = ask(server, CHAT, tools=TOOLS[CHAT], thinking_budget_tokens=1, max_tokens=9)
        self.assertEqual(reply["choices"][0]["message"]["reasoning_content"], idea + " No.")

    def test_a_picture_in_a_result_is_left_out_and_the_model_is_told(self):
        server = self.serve_showing(["picture was left out", "The page:"])
        text, url = {"type": "text", "text": "The page:"}, "data:image/png;base64,AAAA"
        image = {"type": "image", "source": {"type": "base64", "data": "AAAA"}}
        result = {"type": "tool_result", "tool_use_id": "1", "content": [text, image]}
        output = [text, {"type": "input_image", "image_url": url}]
        parts = [text, {"type": "image_url", "image_url": {"url": url}}]
        for route, item in [
            (CHAT, {"role": "tool", "tool_call_id": "1", "content": parts}),
            (MESSAGES, {"role": "user", "content": [result]}),
            (RESPONSES, {"type": "function_call_output", "call_id": "1", "output": output}),
        ]:
            self.assert_shown(server, route, [*HELLO, item])

    def test_anthropics_tools_are_shown_with_the_schema_of_their_version(self):
        server = self.serve_showing(["restart", "my_editor", "undo_edit", "old_path"])
        kinds = {"bash_20250124": "bash", "memory_20250818": "memory", "web_search_20250305": "web"}
        tools = [{"type": kind, "name": name} for kind, name in kinds.items()]
        old, new = ({"type": f"text_editor_{v}", "name": "my_editor"} for v in (20250124, 20250728))
        self.assert_shown(server, MESSAGES, tools=[*tools, old])
        strict = {"messages": HELLO, "chat_template_kwargs": {"strict": True}}
        server.json(MESSAGES, strict | {"tools": [*tools, new]}, status=400)
        computer = {"messages": HELLO, "tools": [{"type": "computer_20250124", "name": "computer"}]}
        self.assertIn("tools[0]", server.json(MESSAGES, computer, status=400)["error"]["message"])

    def test_openais_tools_are_called_and_answered_in_items_of_their_own(self):
        patch = {"type": "update_file", "path": "a", "diff": "@@\n-x\n+y"}
        given = {
            "shell": {"commands": "ls"},
            "local_shell": {"command": ["pwd"]},
            "apply_patch": patch,
        }
        script = [call(name, json.dumps(arguments)) for name, arguments in given.items()]
        wanted = ["max_output_length", "Exit status 2", "no such file", "/home", "Error: no match"]
        server, tools = self.serve_showing(wanted, script=script), [{"type": n} for n in given]
        events = server.events(RESPONSES, {"input": HELLO, "tools": tools})
        items = events[-1]["response"]["output"]
        for step in "added", "done":
            sent = [
                e["item"]["type"] for e in events if e["type"] == f"response.output_item.{step}"
            ]
            self.assertEqual(sent, [f"{name}_call" for name in given])
        self.assertEqual(items[0]["action"]["commands"], ["ls"])
        self.assertEqual(items[1]["action"], {"type": "exec", "command": ["pwd"], "env": {}})
        self.assertEqual(items[2]["operation"], patch)

        ids = [item["call_id"] for item in items]
        run = {"stdout": "", "stderr": "no such file", "outcome": {"type": "exit", "exit_code": 2}}
        failure = {"status": "failed", "output": "no match"}
        results = [
            {"type": "shell_call_output", "call_id": ids[0], "output": [run]},
            {"type": "local_shell_call_output", "id": ids[1], "output": "/home"},
            {"type": "apply_patch_call_output", "call_id": ids[2], **failure},
        ]
        self.assert_shown(server, RESPONSES, HELLO + items + results, tools=tools)
        chosen = ask(server, RESPONSES, tools=tools, tool_choice={"type": "shell"}, max_tokens=1)
        self.assertEqual(chosen["tool_choice"], {"type": "shell"})
