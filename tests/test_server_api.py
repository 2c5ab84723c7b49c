"""The OpenAI and Anthropic routes, on a model whose every token is known."""

import json

import harness
import serving
from serving import CHAT, HELLO, WEATHER

ANSWER = "Grüße, world!"
THINKING = ("<think>", "Need ", "data.", "</think>", "\n\n", "Checking.")
CALL = ("<tool_call>", '\n{"name": "get_weather", "argu', 'ments": {"city": "Par', 'is"}}\n')
AGENT = (*THINKING, *CALL, "</tool_call>")
TOOLS = [{"type": "function", "function": WEATHER}]
ANTHROPIC_TOOLS = [{"name": WEATHER["name"], "input_schema": WEATHER["parameters"]}]
ADAPTIVE = {"type": "adaptive"}
SCHEMA = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}},
    "required": ["ok"],
    "additionalProperties": False,
}
VERDICT = {"type": "json_schema", "json_schema": {"name": "verdict", "schema": SCHEMA}}


def user(content):
    return {"role": "user", "content": content}


def deltas(events, key):
    choices = [event["choices"][0] for event in events[:-1] if event["choices"]]
    return [choice["delta"][key] for choice in choices if choice["delta"].get(key)]


def content(completion):
    return completion["choices"][0]["message"]["content"]


class ChatCompletions(serving.TestCase):
    def test_a_stream_says_what_a_whole_reply_says(self):
        server = self.serve()
        whole = server.chat()
        self.assertEqual(whole["choices"][0]["message"], {"role": "assistant", "content": ANSWER})
        self.assertEqual(whole["usage"]["completion_tokens"], 5)

        events = server.events(CHAT, {"messages": HELLO, "stream_options": {"include_usage": True}})
        self.assertEqual("".join(deltas(events, "content")), ANSWER)
        *_, finish, usage, done = events
        self.assertEqual((finish["choices"][0]["finish_reason"], done), ("stop", "[DONE]"))
        self.assertEqual(usage["usage"]["total_tokens"], whole["usage"]["total_tokens"])

    def test_a_reply_ends_at_a_stop_string_a_limit_or_the_end_of_the_context(self):
        server = self.serve("--ctx", 64)
        for fields, text, reason in [
            ({"stop": "e, wo"}, "Grüß", "stop"),
            ({"stop": ["e, war", "never"]}, ANSWER, "stop"),
            ({"max_completion_tokens": 2}, "Grüße,", "length"),
            ({"max_tokens": 10**9}, ANSWER, "stop"),
        ]:
            (choice,) = server.chat(**fields)["choices"]
            self.assertEqual(
                (choice["message"]["content"], choice["finish_reason"]), (text, reason)
            )
        self.assertEqual(server.chat(ignore_eos=True)["choices"][0]["finish_reason"], "length")

    def test_sampling_settings_reach_the_sampler(self):
        server = self.serve()
        flat = {"logit_bias": {"320": -100}, "temperature": 2, "max_tokens": 20}
        first, again, other = (content(server.chat(seed=seed, **flat)) for seed in (1, 1, 2))
        self.assertEqual(first, again)
        self.assertNotEqual(first, other)

    def test_penalties_count_what_has_been_said(self):
        server = self.serve("--temp", 0)
        # These two tokens' own logits are zero, so their biases alone decide between them.
        request = {"prompt": [5], "max_tokens": 4, "logit_bias": {"70": 100, "71": 99}}
        for penalty, pattern in [
            ({}, "aaaa"),
            ({"presence_penalty": 2}, "abaa"),
            ({"frequency_penalty": 0.6}, "aaba"),
        ]:
            text = server.json("/v1/completions", request | penalty)["choices"][0]["text"]
            self.assertEqual("".join("ab"[c != text[0]] for c in text), pattern, penalty)

    def test_logprobs_cover_the_text_streamed_or_not(self):
        server = self.serve()
        request = {"messages": HELLO, "logprobs": True, "top_logprobs": 3}
        whole = server.json(CHAT, request)["choices"][0]["logprobs"]["content"]
        self.assertEqual(b"".join(bytes(entry["bytes"]) for entry in whole).decode(), ANSWER)
        for entry in whole:
            best, second, _ = entry["top_logprobs"]
            self.assertEqual(best["token"], entry["token"])
            self.assertTrue(second["logprob"] < entry["logprob"] <= 0)
        parts = [event["choices"][0]["logprobs"] for event in server.events(CHAT, request)[:-1]]
        streamed = [entry["token"] for part in parts if part for entry in part["content"]]
        self.assertEqual(streamed, [entry["token"] for entry in whole])

    def test_reasoning_text_and_calls_come_apart(self):
        server = self.serve(script=AGENT)
        (choice,) = server.chat(tools=TOOLS)["choices"]
        message = choice["message"]
        self.assertEqual(choice["finish_reason"], "tool_calls")
        self.assertEqual(
            (message["reasoning_content"], message["content"]), ("Need data.", "Checking.")
        )
        (call,) = message["tool_calls"]
        self.assertEqual(json.loads(call["function"]["arguments"]), {"city": "Paris"})

        events = server.events(CHAT, {"messages": HELLO, "tools": TOOLS})
        self.assertEqual("".join(deltas(events, "reasoning_content")), "Need data.")
        parts = [part for (part,) in deltas(events, "tool_calls")]
        self.assertEqual((parts[0]["index"], parts[0]["function"]["name"]), (0, "get_weather"))
        arguments = "".join(part["function"]["arguments"] for part in parts)
        self.assertEqual(arguments, call["function"]["arguments"])

    def test_a_models_own_id_for_a_call_is_kept_unless_it_repeats(self):
        template = self.scratch / "template.jinja"
        template.write_text("{# <|tool_calls_section_begin|> #}" + serving.TEMPLATE)
        call = "<|tool_call_begin|>functions.get_weather:0<|tool_call_argument_begin|>{}"
        server = self.serve("--template-file", template, script=(call, "<|tool_call_end|>"))
        messages = list(HELLO)
        for number in range(3):
            message = server.chat(messages, tools=TOOLS)["choices"][0]["message"]
            self.assertEqual(message["tool_calls"][0]["id"], f"functions.get_weather:{number}")
            messages += [message, {"role": "tool", "content": "Rain"}]

    def test_reasoning_can_be_switched_off_or_capped(self):
        server = self.serve("--ctx", 256, script=THINKING)
        for off in (
            {"reasoning_effort": "none"},
            {"chat_template_kwargs": {"enable_thinking": False}},
            {"enable_thinking": False},
            {"thinking": False},
        ):
            message = server.chat(**off)["choices"][0]["message"]
            self.assertEqual(message, {"role": "assistant", "content": "Checking."})
        for key in "thinking_budget_tokens", "thinking_token_budget", "reasoning_budget":
            message = server.chat(**{key: 1})["choices"][0]["message"]
            self.assertEqual(
                (message["reasoning_content"].strip(), message["content"]), ("Need", "Checking.")
            )

    def test_formats_and_tool_choice_overrule_the_model(self):
        server = self.serve("--ctx", 1024, "--seed", 0)
        self.assertEqual(list(json.loads(content(server.chat(response_format=VERDICT)))), ["ok"])
        tools = [*TOOLS, {"type": "function", "function": {"name": "judge", "parameters": SCHEMA}}]
        choice = {"type": "function", "function": {"name": "judge"}}
        (call,) = server.chat(tools=tools, tool_choice=choice)["choices"][0]["message"][
            "tool_calls"
        ]
        self.assertEqual(call["function"]["name"], "judge")
        self.assertEqual(list(json.loads(call["function"]["arguments"])), ["ok"])

    def test_a_model_that_would_stop_while_it_reasons_still_writes_its_json(self):
        server = self.serve("--ctx", 256, script=("<think>", "Hm."))
        message = server.chat(response_format=VERDICT)["choices"][0]["message"]
        self.assertEqual(message["reasoning_content"], "Hm.")
        self.assertEqual(list(json.loads(message["content"])), ["ok"])

    def test_json_mode_ends_with_the_object(self):
        server = self.serve(script=('{"a"', ": [1]", "}", " Enjoy!"))
        self.assertEqual(
            content(server.chat(response_format={"type": "json_object"})), '{"a": [1]}'
        )

    def test_a_template_file_replaces_the_models(self):
        template = self.scratch / "template.jinja"
        template.write_text("{% for message in messages %}{{ message.content }}{% endfor %}")
        reply = self.serve("--template-file", template).chat([user("1234")])
        self.assertEqual(reply["usage"]["prompt_tokens"], 4)

    def test_what_agents_really_send_is_accepted(self):
        broken = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"a": '}}
        messages = [
            {"role": "developer", "content": [{"type": "text", "text": "A", "cache_control": {}}]},
            {"role": "system", "content": "B"},
            user("C"),
            {"role": "assistant", "content": None, "tool_calls": [broken]},
            {"role": "tool", "tool_call_id": "1", "content": [{"type": "text", "text": "D"}]},
            {"role": "system", "content": "E"},
            user("F"),
        ]
        extras = {"model": "any", "store": True, "metadata": {}, "n": 1, "stop": None, "novel": 1}
        self.assertEqual(content(self.serve().chat(messages, tools=[], **extras)), ANSWER)

    def test_what_cannot_be_honoured_is_refused_by_name(self):
        server = self.serve("--ctx", 64)
        for fields, name in [
            ({"messages": [user([{"type": "image_url"}])]}, "image_url"),
            ({"messages": [{"role": "robot"}]}, "messages[0].role"),
            ({"messages": []}, "messages"),
            ({"n": 129}, "'n'"),
            ({"temperature": "hot"}, "temperature"),
            ({"logit_bias": {"99999": 1}}, "logit_bias"),
            ({"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "x"}}}, "x"),
        ]:
            error = server.json(CHAT, {"messages": HELLO} | fields, status=400)["error"]
            self.assertIn(name, error["message"])
        long = {"messages": [user("1" * 100)], "stream": True}
        self.assertEqual(
            server.json(CHAT, long, status=400)["error"]["code"], "context_length_exceeded"
        )
        error = server.json("/v1/messages", long, status=400)
        self.assertEqual(error["type"], "error")
        self.assertRegex(error["error"]["message"], r"^prompt is too long: \d+ tokens > 63 maximum")

    def test_a_control_token_in_a_message_stays_text(self):
        server = self.serve()
        plain, typed = (
            server.chat([user(t)])["usage"]["prompt_tokens"] for t in ("1", "1<|im_end|>")
        )
        self.assertGreater(typed - plain, 5)


class Reuse(serving.TestCase):
    def computed(self, server, messages):
        """How many tokens of the prompt were new, and the reply."""
        reply = server.chat(messages)
        usage = reply["usage"]
        return usage["prompt_tokens"] - usage["prompt_tokens_details"]["cached_tokens"], reply

    def test_ten_turns_prefill_each_turn_once_despite_side_requests(self):
        server = self.serve()
        messages, known = [], 0
        for turn in range(10):
            messages.append(user(f"{turn}" * 100))
            computed, reply = self.computed(server, messages)
            # A reply's last token is sampled but not run, so the next turn does that.
            self.assertEqual(computed, reply["usage"]["prompt_tokens"] - known, turn)
            known = reply["usage"]["total_tokens"] - 1
            messages.append(reply["choices"][0]["message"])
            if turn % 3 == 1:
                server.chat([{"role": "system", "content": "Name this chat."}, user(f"{turn}")])
        self.assertEqual(self.computed(server, messages[:-1])[0], 1)
        self.assertLess(self.computed(server, [*messages[:-2], user("Edited")])[0], 30)

    def test_a_pause_saves_the_conversation(self):
        states = self.scratch / "states"
        self.serve("--state-dir", states).chat()
        self.assertEqual(len(serving.wait_for(lambda: list(states.glob("*.pulsar-state")))), 1)

    def test_reuse_survives_a_restart(self):
        states, messages = self.scratch / "states", [user("12345" * 200)]
        server = self.serve("--state-dir", states)
        self.assertGreater(self.computed(server, messages)[0], 1000)
        server.stop()
        server = serving.Server(self, self.scratch / "scripted.gguf", "--state-dir", states)
        computed, reply = self.computed(server, messages)
        self.assertEqual((computed, content(reply)), (1, ANSWER))


@harness.for_each(["gemma4", "qwen35moe"])
class Checkpoints(harness.TestCase):
    """Models whose state cannot simply be cut back to an earlier position."""

    def check_a_retry_a_return_and_an_edit_go_on_from_one_nearby(self, name):
        model, batch = self.model(name), 16
        options = "--ctx", 256, "--batch", batch, "--temp", 0, "--threads", 1
        server = serving.Server(self, model, *options)

        def complete(server, prompt):
            request = {"prompt": prompt, "max_tokens": 24, "ignore_eos": True, "logprobs": 1}
            reply = server.json("/v1/completions", request)
            cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
            return cached, reply["choices"][0]["logprobs"]["token_logprobs"]

        first = list(range(1, 161))
        complete(server, first)
        for prompt, common in (first, 160), (first[:140] + [7] * 9, 140):
            complete(server, [200, 201, 202])
            cached, logprobs = complete(server, prompt)
            self.assertIn(cached, range(common - batch, common + 1))
            self.assertEqual((0, logprobs), complete(serving.Server(self, model, *options), prompt))


class Completions(serving.TestCase):
    def test_text_or_ids_are_continued(self):
        server = self.serve()
        for prompt, text in ("Say", ANSWER), (["Say"], ANSWER), ([5, 321], " world!"):
            (choice,) = server.json("/v1/completions", {"prompt": prompt})["choices"]
            self.assertEqual((choice["text"], choice["finish_reason"]), (text, "stop"))
        events = server.events("/v1/completions", {"prompt": "Say ", "echo": True})
        self.assertEqual("".join(e["choices"][0]["text"] for e in events[:-1]), "Say " + ANSWER)
        (choice,) = server.json("/v1/completions", {"prompt": "Say", "logprobs": 2})["choices"]
        self.assertEqual(choice["logprobs"]["text_offset"], [3, 5, 9, 13])
        for prompt in [99999], "", ["a", 2]:
            server.fetch("/v1/completions", {"prompt": prompt}, status=400)

    def test_a_schema_is_enforced_or_refused(self):
        server = self.serve()
        request = {"prompt": "Say", "response_format": VERDICT}
        (choice,) = server.json("/v1/completions", request)["choices"]
        self.assertEqual(list(json.loads(choice["text"])), ["ok"])
        request["response_format"] = {"type": "json_schema", "schema": {"not": {}}}
        self.assertIn("'not'", server.fetch("/v1/completions", request, status=400).text)


class Messages(serving.TestCase):
    def test_a_stream_builds_the_blocks_of_a_whole_reply(self):
        server = self.serve(script=AGENT)
        request = {"messages": HELLO, "tools": ANTHROPIC_TOOLS, "thinking": ADAPTIVE}
        whole = server.json("/v1/messages?beta=true", request)
        thinking, text, call = whole["content"]
        self.assertEqual((thinking["thinking"], text["text"]), ("Need data.", "Checking."))
        self.assertEqual((call["input"], whole["stop_reason"]), ({"city": "Paris"}, "tool_use"))

        events = [e for e in server.events("/v1/messages", request) if e["type"] != "ping"]
        outline = [event["type"] for event in events if event["type"] != "content_block_delta"]
        blocks = ["content_block_start", "content_block_stop"] * 3
        self.assertEqual(outline, ["message_start", *blocks, "message_delta", "message_stop"])
        arguments = "".join(event.get("delta", {}).get("partial_json", "") for event in events)
        self.assertEqual(json.loads(arguments), call["input"])
        usage, counted = events[-2]["usage"], server.json("/v1/messages/count_tokens", request)
        self.assertEqual(
            usage["input_tokens"] + usage["cache_read_input_tokens"], counted["input_tokens"]
        )

    def test_the_stop_sequence_is_named_and_a_last_assistant_message_is_continued(self):
        server = self.serve()
        reply = server.json("/v1/messages", {"messages": HELLO, "stop_sequences": ["x", "orl"]})
        self.assertEqual((reply["stop_reason"], reply["stop_sequence"]), ("stop_sequence", "orl"))
        begun = [*HELLO, {"role": "assistant", "content": "Grüße,"}]
        self.assertEqual(
            server.json("/v1/messages", {"messages": begun})["content"][0]["text"], " world!"
        )

    def test_json_that_a_last_assistant_message_begins_is_finished(self):
        server, held = self.serve(), {"type": "json_schema", "schema": SCHEMA}

        def request(begun):
            return {"messages": [*HELLO, {"role": "assistant", "content": begun}]}

        for begun in "{", '\n{"ok":', '{"ok": tr', '{"ok": true}\n':
            with self.subTest(begun):
                reply = server.json(
                    "/v1/messages", request(begun) | {"output_config": {"format": held}}
                )
                self.assertEqual(reply["stop_reason"], "end_turn")
                rests = ["".join(block["text"] for block in reply["content"])]
                more = {"continue_final_message": True, "response_format": VERDICT, "tools": TOOLS}
                rests.append(content(server.json(CHAT, request(begun) | more)))
                for rest in rests:
                    self.assertIsInstance(json.loads(begun + rest)["ok"], bool)
        after_words = server.json("/v1/messages", request("Here it is:") | {"output_format": held})
        self.assertIsInstance(json.loads(after_words["content"][0]["text"])["ok"], bool)
        for begun in '{"ok": 1', '{"ok": true} and':
            error = server.json("/v1/messages", request(begun) | {"output_format": held}, status=400)
            self.assertIn("last message", error["error"]["message"])

    def test_a_tool_that_a_search_loads_is_defined_there_and_the_prompt_is_reused(self):
        server = self.serve(script=(*CALL, "</tool_call>"))
        search = {"name": "ToolSearch", "input_schema": {"type": "object"}}
        first = {"messages": [user("1" * 300)], "tools": [search], "max_tokens": 1}
        known = server.json("/v1/messages", first)["usage"]["input_tokens"]
        use = {"type": "tool_use", "id": "c", "name": "ToolSearch", "input": {}}
        found = [{"type": "tool_reference", "tool_name": "get_weather"}]
        added = {"type": "tool_addition", "tool": {"type": "tool_reference", "name": "get_weather"}}
        tools = [search, ANTHROPIC_TOOLS[0] | {"defer_loading": True, "description": "2" * 500}]
        for later in [
            [
                {"role": "assistant", "content": [use]},
                user([{"type": "tool_result", "tool_use_id": "c", "content": found}]),
            ],
            [{"role": "system", "content": [added, added]}],
        ]:
            request = {"messages": first["messages"] + later, "tools": tools}
            reply = server.json("/v1/messages", request)
            self.assertEqual(reply["content"][0]["input"], {"city": "Paris"})
            self.assertGreater(reply["usage"]["cache_read_input_tokens"], known - 40)
            self.assertIn(reply["usage"]["input_tokens"], range(500, 1000))


class Responses(serving.TestCase):
    def test_a_stream_ends_in_the_whole_response(self):
        server = self.serve(script=AGENT)
        events = server.events(
            "/v1/responses", {"input": "Hi", "tools": [{"type": "function", **WEATHER}]}
        )
        self.assertEqual([event["sequence_number"] for event in events], list(range(len(events))))
        self.assertEqual(
            (events[0]["type"], events[-1]["type"]), ("response.created", "response.completed")
        )
        output = events[-1]["response"]["output"]
        self.assertEqual(
            [e["item"] for e in events if e["type"] == "response.output_item.done"], output
        )
        self.assertEqual(
            [item["type"] for item in output], ["reasoning", "message", "function_call"]
        )

    def test_a_cut_response_is_incomplete_and_stored_state_is_refused(self):
        server = self.serve()
        cut = server.json("/v1/responses", {"input": "Hi", "max_output_tokens": 1})
        self.assertEqual(cut["incomplete_details"], {"reason": "max_output_tokens"})
        error = server.json(
            "/v1/responses", {"input": "Hi", "previous_response_id": "r"}, status=400
        )
        self.assertEqual(error["error"]["param"], "previous_response_id")

    def test_tools_may_come_in_namespaces_and_as_items(self):
        call = '{"name": "sky__get_weather", "arguments": {"city": "Paris"}}'
        server = self.serve(script=("<tool_call>", call, "</tool_call>"))
        tools = [{"type": "namespace", "name": "sky", "tools": [{"type": "function", **WEATHER}]}]
        listed = {"type": "additional_tools", "role": "developer", "tools": tools}
        for request in {"input": HELLO, "tools": tools}, {"input": [listed, *HELLO]}:
            response = server.events("/v1/responses", request)[-1]["response"]
            (item,) = response["output"]
            self.assertEqual((item["namespace"], item["name"]), ("sky", "get_weather"))
        result = {"type": "function_call_output", "call_id": item["call_id"], "output": "Rain"}
        usage = server.json("/v1/responses", {"input": [listed, *HELLO, item, result]})["usage"]
        self.assertGreater(
            usage["input_tokens_details"]["cached_tokens"], response["usage"]["input_tokens"]
        )

    def test_a_clients_search_adds_tools_and_the_prompt_is_reused(self):
        call = '{"name": "tool_search", "arguments": {"query": "sky"}}'
        server = self.serve(script=("<tool_call>", call, "</tool_call>"))
        request = {"input": HELLO, "tools": [{"type": "tool_search", "execution": "client"}]}
        first = server.events("/v1/responses", request)[-1]["response"]
        (item,) = first["output"]
        self.assertEqual((item["type"], item["arguments"]), ("tool_search_call", {"query": "sky"}))
        tools = [{"type": "function", **WEATHER, "description": "1" * 500}]
        found = {"type": "tool_search_output", "call_id": item["call_id"], "tools": tools}
        usage = server.json("/v1/responses", request | {"input": [*HELLO, item, found]})["usage"]
        cached = usage["input_tokens_details"]["cached_tokens"]
        self.assertGreater(cached, first["usage"]["input_tokens"])
        self.assertGreater(usage["input_tokens"] - cached, 500)

    def test_a_message_from_another_agent_is_a_users(self):
        server = self.serve()
        known = server.json("/v1/responses", {"input": "Task:\nCount"})["usage"]["input_tokens"]
        parts = [
            {"type": "input_text", "text": "Task:"},
            {"type": "encrypted_content", "encrypted_content": "Count"},
        ]
        request = {"input": [{"type": "agent_message", "author": "/root", "content": parts}]}
        usage = server.json("/v1/responses", request)["usage"]
        self.assertEqual(usage["input_tokens_details"]["cached_tokens"], known - 1)


class OneConversation(serving.TestCase):
    def test_all_three_apis_make_the_same_prompt_of_it(self):
        server = self.serve()
        function = {"name": "get_weather", "arguments": '{"city": "Paris"}'}
        turn = {"role": "assistant", "content": "Look.", "reasoning_content": "Hm."}
        chat = [
            {"role": "system", "content": "Be brief."},
            *HELLO,
            turn | {"tool_calls": [{"id": "c", "type": "function", "function": function}]},
            {"role": "tool", "tool_call_id": "c", "content": "Rain"},
        ]
        tokens = server.chat(chat, tools=TOOLS)["usage"]["prompt_tokens"]

        items = [
            *HELLO,
            {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "Hm."}]},
            {"role": "assistant", "content": [{"type": "output_text", "text": "Look."}]},
            {"type": "function_call", "call_id": "c", **function},
            {"type": "function_call_output", "call_id": "c", "output": "Rain"},
        ]
        request = {
            "instructions": "Be brief.",
            "input": items,
            "tools": [{"type": "function", **WEATHER}],
        }
        usage = server.json("/v1/responses", request)["usage"]
        self.assertEqual(usage["input_tokens_details"]["cached_tokens"], tokens - 1)

        blocks = [
            {"type": "thinking", "thinking": "Hm.", "signature": ""},
            {"type": "text", "text": "Look."},
            {"type": "tool_use", "id": "c", "name": "get_weather", "input": {"city": "Paris"}},
        ]
        result = {"type": "tool_result", "tool_use_id": "c", "content": "Rain"}
        request = {
            "system": [
                {"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}
            ],
            "messages": [*HELLO, {"role": "assistant", "content": blocks}, user([result])],
            "tools": [ANTHROPIC_TOOLS[0] | {"description": WEATHER["description"]}],
            "thinking": ADAPTIVE,
        }
        usage = server.json("/v1/messages", request)["usage"]
        self.assertEqual(usage["cache_read_input_tokens"], tokens - 1)
