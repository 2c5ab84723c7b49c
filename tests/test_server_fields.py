"""A field that would change the reply is honoured or refused by name, and a cut reply says so."""

import json
import pathlib

import serving
from serving import CHAT, HELLO, WEATHER

TEXT, MESSAGES, RESPONSES = "/v1/completions", "/v1/messages", "/v1/responses"
ANSWER = "Grüße, world!"
FIRST_OF_SCRIPT = 320
OBJECT = {"type": "json_schema", "schema": {"type": "object"}}


def said(server, route, **fields):
    """The text and the finish reason, from a chat or a plain completion."""
    (choice,) = server.json(route, {"messages": HELLO, "prompt": "Say"} | fields)["choices"]
    return choice["message"]["content"] if route == CHAT else choice["text"], choice[
        "finish_reason"
    ]


class Honoured(serving.TestCase):
    def test_limits_stop_tokens_and_a_schema_at_the_top(self):
        server = self.serve("--temp", 0)
        for route in CHAT, TEXT:
            for fields, want in [
                ({"n_predict": 2}, ("Grüße,", "length")),
                ({"n_predict": -1, "max_tokens": 1}, ("Gr", "length")),
                ({"stop_token_ids": [FIRST_OF_SCRIPT + 2]}, ("Grüße,", "stop")),
                ({"json_schema": {"const": 7}}, ("7", "stop")),
                ({"structured_outputs": {"json": '{"const": 7}'}}, ("7", "stop")),
                ({"min_tokens": 2, "stop": ["Gr", "ld"]}, ("Grüße, wor", "stop")),
                ({"min_tokens": 4}, (ANSWER, "stop")),
                ({"max_output_tokens": 1, "logit_bias": []}, ("Gr", "length")),
                ({"stop": "ld", "stop_sequences": ["wor"]}, ("Grüße, ", "stop")),
            ]:
                self.assertEqual(said(server, route, **fields), want, fields)
            text, reason = said(server, route, min_tokens=6, max_tokens=6)
            self.assertEqual((text[: len(ANSWER)], reason), (ANSWER, "length"))

    def test_the_repeat_penalty_looks_as_far_back_as_it_is_told(self):
        server = self.serve("--temp", 0)
        # The script's first token beats this bias, unless the penalty reaches back to it.
        prompt = {"prompt": [FIRST_OF_SCRIPT, *[5] * 100], "max_tokens": 1, "repeat_penalty": 10}
        request = prompt | {"logit_bias": {"70": 20}}
        for window, is_spared in (100, True), (0, True), (101, False), (-1, False):
            text, _ = said(server, TEXT, **request, repeat_last_n=window)
            self.assertEqual(text == "Gr", is_spared, window)

    def test_a_request_can_do_without_the_cache(self):
        server = self.serve()
        replies = [server.chat(cache_prompt=flag) for flag in (True, False, True)]
        cached = [reply["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in replies]
        self.assertEqual(cached, [0, 0, replies[0]["usage"]["prompt_tokens"] - 1])

    def test_all_64_bits_of_a_seed_count(self):
        server = self.serve()
        seeds = [2**63, 2**63 + 1, 2**64 - 2, 2**63]
        texts = [said(server, TEXT, temperature=100, max_tokens=12, seed=seed) for seed in seeds]
        self.assertEqual((len(set(texts)), texts[0]), (3, texts[3]))

    def test_a_seeded_prompt_is_not_spelt_as_an_earlier_reply_was(self):
        server = self.serve(script=("7", "8", "9", "789", "0"))
        history = [*HELLO, {"role": "assistant", "content": "7897890"}, *HELLO]

        def size(**fields):
            request = {"input": history, **fields}
            return server.json(RESPONSES + "/input_tokens", request)["input_tokens"]

        fresh = size()
        server.chat(history[:1])
        self.assertEqual((size(seed=1), size()), (fresh, fresh + 2))
        self.assertEqual(server.chat(history, seed=1)["usage"]["prompt_tokens"], fresh)

    def test_a_stop_string_may_spell_a_control_token(self):
        server = self.serve(script=("x = 1\n", "<|file_sep|>", "other.py"), controls=[1])
        for route in CHAT, TEXT:
            for stop, text in [
                ("<|file_sep|>", "x = 1\n"),
                ("\n<|file_sep|>other", "x = 1"),
                ("<|file_sep|>never", "x = 1\nother.py"),
                ("file", "x = 1\nother.py"),
            ]:
                self.assertEqual(said(server, route, stop=stop), (text, "stop"), (route, stop))


class Refused(serving.TestCase):
    def test_a_sampler_that_we_lack_is_refused_unless_it_is_off(self):
        server = self.serve()
        order = ["penalties", "dry", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature"]
        for name, off, on in [
            ("mirostat", 0, 2),
            ("typical_p", 1, 0.9),
            ("dry_multiplier", 0, 0.8),
            ("xtc_probability", 0.0, 0.5),
            ("top_n_sigma", -1, 1),
            ("use_beam_search", False, True),
            ("bad_words", [], ["a"]),
            ("guided_regex", "", "a+"),
            ("samplers", order, order[::-1]),
            ("seed", 2**64 - 1, 2**64),
            ("stop_token_ids", [], 3),
        ]:
            for route in CHAT, TEXT, MESSAGES, RESPONSES:
                key = "prompt" if route == TEXT else "input"
                request = {"messages": HELLO, key: "a", "min_p": 0.1}
                server.fetch(route, request | {name: off})
                self.assertIn(name, server.fetch(route, request | {name: on}, status=400).text)

    def test_reasoning_is_not_put_into_the_content(self):
        server = self.serve()
        server.fetch(CHAT, {"messages": HELLO, "reasoning_format": "auto"})
        refused = server.fetch(CHAT, {"messages": HELLO, "reasoning_format": "none"}, status=400)
        self.assertIn("reasoning_format", refused.text)


class Logprobs(serving.TestCase):
    def test_those_of_a_chat_spell_its_content(self):
        call = ("<tool_call>", '{"name": "get_weather", "arguments": {}}', "</tool_call>")
        thought = ("<think>", "Yes?", "</think>", "\n\n")
        server = self.serve(script=(*thought, " Yes", ", so", " it is.", " \n", *call))
        request = {"messages": HELLO, "tools": [{"function": WEATHER}], "logprobs": True}
        for fields, tokens in [
            ({}, ["Yes", ", so", " it is."]),
            ({"stop": "so far"}, ["Yes", ", so", " it is."]),
            ({"stop": "so it"}, ["Yes", ", "]),
            ({"max_tokens": 2}, []),
        ]:
            (choice,) = server.json(CHAT, request | fields)["choices"]
            self.assertEqual([entry["token"] for entry in choice["logprobs"]["content"]], tokens)
            self.assertEqual(choice["message"]["content"], "".join(tokens))
            parts = [
                e["choices"][0]["logprobs"] for e in server.events(CHAT, request | fields)[:-1]
            ]
            self.assertEqual(
                [e["token"] for part in parts if part for e in part["content"]], tokens
            )

    def test_the_last_events_of_a_response_have_them_all(self):
        server = self.serve(script=("<think>", "Hm.", "</think>", "Yes", "!"))
        request = {"input": "Hi", "include": ["message.output_text.logprobs"]}
        events = server.events(RESPONSES, request)
        (done,) = [event for event in events if event["type"] == "response.output_text.done"]
        for holder in done, events[-1]["response"]["output"][1]["content"][0]:
            self.assertEqual([entry["token"] for entry in holder["logprobs"]], ["Yes", "!"])


class Cut(serving.TestCase):
    def test_json_that_a_stop_string_cuts_is_no_success(self):
        server = self.serve(script=('{"a": "x', "###", '"}'))
        for route in CHAT, TEXT:
            for stop in {"stop": "###"}, {"stop_token_ids": [FIRST_OF_SCRIPT + 1]}:
                cut = said(server, route, response_format=OBJECT, **stop)
                self.assertEqual(cut, ('{"a": "x', "length"))
        request = {"messages": HELLO, "output_format": OBJECT, "stop_sequences": ["###"]}
        self.assertEqual(server.json(MESSAGES, request)["stop_reason"], "max_tokens")
        run = ["-m", self.scratch / "scripted.gguf", "--json-schema", "{}", "--stop", "###"]
        self.assertIn("cut short", self.refusal(*run, "-p", "a"))
        self.assertIn("cut short", self.refusal(*run, "--chat", "-p", "a"))
        self.assertIn("cut short", self.pulsar(*run, "--chat", stdin="a\n", status=1).stderr)

    def test_a_piped_chat_that_skips_a_line_fails_in_the_end(self):
        model = serving.scripted_model(self.scratch / "scripted.gguf", ["Fine."])
        for line in "/etc", "1" * 200:
            done = self.pulsar("-m", model, "--chat", "--ctx", 128, stdin=f"{line}\nHi\n", status=1)
            self.assertEqual((done.stdout, "skipped" in done.stderr), ("Fine.\n", True))

    def test_a_full_context_and_a_cut_item_have_their_own_words(self):
        server = self.serve("--ctx", 64, script=("<think>", "Hm.", "</think>", "Yes", "!"))
        reply = server.json(MESSAGES, {"messages": HELLO, "ignore_eos": True, "max_tokens": 99})
        self.assertEqual(reply["stop_reason"], "model_context_window_exceeded")
        events = server.events(RESPONSES, {"input": "Hi", "max_output_tokens": 4})
        items = [event["item"] for event in events if event["type"] == "response.output_item.done"]
        self.assertEqual([item["status"] for item in items], ["completed", "incomplete"])
        self.assertEqual(items, events[-1]["response"]["output"])


class Responses(serving.TestCase):
    def test_a_reference_stands_for_its_item_and_input_tokens_are_counted(self):
        server = self.serve(script=("<think>", "Hm.", "</think>", "Yes"))
        items = server.json(RESPONSES, {"input": HELLO})["output"]
        want = server.json(RESPONSES, {"input": [*HELLO, *items, *HELLO]})["usage"]["input_tokens"]
        for kind in {"type": "item_reference"}, {}:
            request = {"input": [*HELLO, *(kind | {"id": item["id"]} for item in items), *HELLO]}
            counted = server.json(RESPONSES + "/input_tokens", request)
            self.assertEqual(counted, {"object": "response.input_tokens", "input_tokens": want})
        unstored = server.json(RESPONSES, {"input": HELLO, "store": False})["output"][0]
        error = server.json(RESPONSES, {"input": [{"id": unstored["id"]}]}, status=400)["error"]
        self.assertEqual(error["param"], "input[0].id")

    def test_reasoning_is_streamed_as_a_part_and_as_a_summary(self):
        events = self.serve(script=("<think>", "Hm.", "</think>")).events(RESPONSES, {"input": "a"})
        kinds = [event["type"].removeprefix("response.") for event in events[2:-1]]
        text = ["reasoning_text.delta", "reasoning_summary_text.delta", "reasoning_text.done"]
        summary = ["reasoning_summary_text.done", "reasoning_summary_part.done"]
        opening = ["output_item.added", "content_part.added", "reasoning_summary_part.added"]
        self.assertEqual(
            kinds, [*opening, *text, "content_part.done", *summary, "output_item.done"]
        )
        (item,) = events[-1]["response"]["output"]
        self.assertEqual([item[key][0]["text"] for key in ("summary", "content")], ["Hm."] * 2)


class Messages(serving.TestCase):
    def test_the_text_of_documents_and_search_results_reaches_the_model(self):
        server = self.serve()
        parts = [{"type": "text", "text": "One"}, {"type": "text", "text": "Two"}]
        found = {"type": "search_result", "source": "S", "title": "T", "content": parts}
        document = {"type": "document", "source": {"type": "content", "content": parts}}
        for block, text in [
            (found, "Title: T\nSource: S\nOne\nTwo"),
            (document | {"context": "C"}, "Context: C\nOne\nTwo"),
        ]:
            for wrap in list, lambda content: [{"type": "tool_result", "content": content}]:
                for content in {"type": "text", "text": text}, block:
                    request = {"messages": [{"role": "user", "content": wrap([content])}]}
                    usage = server.json(MESSAGES, request | {"max_tokens": 1})["usage"]
                self.assertEqual(usage["input_tokens"], 1, "all but the last token were cached")


def with_result(result):
    """The same tool result, as each route takes it."""
    block = {"type": "tool_result", "content": result}
    return [
        (CHAT, {"messages": [{"role": "tool", "content": result}]}),
        (MESSAGES, {"messages": [{"role": "user", "content": [block]}]}),
        (RESPONSES, {"input": [{"type": "function_call_output", "output": result}]}),
    ]


class Content(serving.TestCase):
    def assert_same_prompt(self, server, route, known, request):
        server.json(route, known | {"max_tokens": 1, "max_output_tokens": 1})
        server.json(route, request | {"max_tokens": 1, "max_output_tokens": 1})
        self.assertEqual(server.json("/stats")["latest"]["prompt_n"], 1, (route, request))

    def test_a_message_whose_content_is_missing_is_refused(self):
        server = self.serve()
        for route, key in (CHAT, "messages"), (MESSAGES, "messages"), (RESPONSES, "input"):
            for rest, field in [
                ({"content": None}, "content"),
                ({"contents": "Hi"}, "content"),
                ({"content": [{"text": "Hi", "picture": "a.png"}]}, "content[0].type"),
            ]:
                error = server.json(route, {key: [{"role": "user"} | rest]}, status=400)["error"]
                self.assertIn(f"'{key}[0].{field}' is required", error["message"])
        for role in "system", "tool":
            server.chat([{"role": role, "content": None}, *HELLO])
            server.chat([{"role": role, "tool_call_id": "1"}, *HELLO])
            server.json(CHAT, {"messages": [{"role": role, "text": "A"}, *HELLO]}, status=400)

    def test_a_result_that_is_data_is_shown_as_json(self):
        server = self.serve()
        for data in [
            {"type": "profile", "name": "Zoë"},
            {"type": "context", "text": "hello"},
            {"text": "hello", "lang": "en"},
            {"type": "text", "text": "hello", "lang": "en"},
            {"type": "image", "name": "nginx"},
            {"temp": 22},
            [{"type": "file", "name": "a.txt"}, {"type": "search_result", "snippet": "b"}],
            [1, 2],
            22.5,
        ]:
            spelt = with_result(json.dumps(data, ensure_ascii=False))
            for (route, known), (_, request) in zip(spelt, with_result(data), strict=True):
                self.assert_same_prompt(server, route, known, request)

    def test_a_tool_in_another_apis_shape_is_shown_or_refused(self):
        server, schema = self.serve(), WEATHER["parameters"]
        own = {"name": WEATHER["name"], "description": WEATHER["description"]}
        known = {"messages": HELLO, "tools": [own | {"input_schema": schema}]}
        for tool in [
            {"type": "function", "function": WEATHER},
            {"type": "function"} | WEATHER,
            WEATHER,
            own | {"inputSchema": schema},
        ]:
            self.assert_same_prompt(server, MESSAGES, known, known | {"tools": [tool]})
        for route in MESSAGES, RESPONSES:
            request = {"messages": HELLO, "input": "Hello"}
            server.json(route, request | {"tools": [{"type": "web_search", "name": "web_search"}]})
            error = server.json(route, request | {"tools": [WEATHER | {"type": "tool"}]}, status=400)
            self.assertIn("tools[0].type", error["error"]["message"])

    def test_chats_response_format_holds_on_every_route(self):
        server, seven = self.serve(), {"type": "json_schema", "schema": {"const": 7}}
        request = {"messages": HELLO, "input": "Hello", "response_format": seven}
        self.assertEqual(server.json(RESPONSES, request)["output"][-1]["content"][0]["text"], "7")
        self.assertEqual(server.json(MESSAGES, request)["content"][0]["text"], "7")
        reply = server.json(RESPONSES, request | {"text": {"format": OBJECT}})
        self.assertEqual(reply["output"][-1]["content"][0]["text"], "7")
        eight = seven | {"schema": {"const": 8}}
        server.json(RESPONSES, request | {"text": {"format": eight}}, status=400)

    def test_an_encoded_file_in_any_wrapping_becomes_a_note(self):
        server, data = self.serve(), "iVBORw0KGgo/" * 3000
        for part in [
            {"type": "image-data", "data": data},
            {"type": "file", "url": f"data:application/pdf;base64,{data}"},
            {"type": "resource", "resource": {"blob": data}},
        ]:
            prompt = server.json("/apply-template", with_result([part])[0][1])["prompt"]
            self.assertRegex(prompt, f"{part['type']}.*A file was left out")
            self.assertLess(len(prompt), 1000)
        gene = server.json("/apply-template", with_result({"gene": "ACGT" * 600})[0][1])
        self.assertIn("ACGT" * 600, gene["prompt"])

    def test_a_file_in_a_result_becomes_a_note(self):
        parts = [{"type": "text", "text": "A", "id": "1"}, {"type": "file", "file": {}}, {"b": 1}]
        prompt = self.serve().json("/apply-template", with_result(parts)[0][1])["prompt"]
        self.assertRegex(prompt, r'A\n\[A file was left out .*\]\n\{"b": 1\}')


class Process(serving.TestCase):
    def test_the_key_is_not_left_in_the_arguments(self):
        server = self.serve("--api-key=first-secret", "--api-key", "sécret", "--alias", "kept")
        arguments = pathlib.Path(f"/proc/{server.process.pid}/cmdline").read_bytes()
        words = [word for word in arguments.split(b"\0") if word]
        self.assertEqual(words[-4:], [b"--api-key=", b"--api-key", b"--alias", b"kept"])
        server.fetch("/v1/models", headers={"x-api-key": "sécret".encode()})

    def test_a_client_that_sent_more_and_left_is_noticed(self):
        server = self.serve()
        body = json.dumps(serving.ENDLESS)
        client = server.connect()
        head = f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
        client.sendall((head + body).encode())
        serving.wait_for(lambda: server.json("/stats")["running"])
        client.sendall(b"\r\n")
        client.close()
        serving.wait_for(lambda: server.json("/stats")["totals"]["cancelled"] == 1)
