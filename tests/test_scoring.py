"""The routes by which evaluation harnesses tokenize and score a text."""

import numpy as np

import harness
import serving
from serving import HELLO

TEXT = "/v1/completions"
SCORED = {"echo": True, "logprobs": 1, "max_tokens": 1, "temperature": 0}


@harness.on_each_backend
@harness.for_each(["qwen3moe", "qwen35moe", "gemma4"])
class Scores(harness.TestCase):
    def check_prompts_in_company_get_their_own_logits_whatever_is_cached(self, name):
        model, tokens = self.model(name), [(7 * n * n + 3) % 250 for n in range(45)]
        logits = self.logits(model, tokens, "--batch", 16).astype(float)
        logprobs = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
        server = serving.Server(self, model, "--batch", 16, "--parallel", 3, "--ngram", 3, "-t", 1)
        server.json(TEXT, {"prompt": tokens, "max_tokens": 1})
        lengths = [45, 1, 17, 2, 45]
        reply = server.json(TEXT, SCORED | {"prompt": [tokens[:length] for length in lengths]})
        for length, choice in zip(lengths, reply["choices"], strict=True):
            got, best = choice["logprobs"]["token_logprobs"], logprobs[:length].max(axis=1)
            want = [*logprobs[range(length - 1), tokens[1:length]], best[-1]]
            np.testing.assert_allclose(got[1:], want, atol=1e-4)
            first, *tops = choice["logprobs"]["top_logprobs"]
            np.testing.assert_allclose([max(top.values()) for top in tops], best, atol=1e-4)
            self.assertEqual((got[0], first), (None, None))


class Echo(serving.TestCase):
    def test_an_end_token_has_exactly_one_entry(self):
        server = self.serve(script=["ok"])
        choice = server.json(TEXT, SCORED | {"prompt": "aok"})["choices"][0]
        self.assertEqual((choice["text"], choice["finish_reason"]), ("aok", "stop"))
        self.assertEqual(choice["logprobs"]["tokens"][:-1], ["a", "ok"])
        alone = server.json(TEXT, SCORED | {"prompt": "aok", "max_tokens": 0})["choices"][0]
        self.assertEqual(alone["logprobs"]["tokens"], ["a", "ok"])

    def test_a_stream_adds_up_to_the_whole_and_offsets_lie_in_the_text(self):
        server = self.serve()
        ids = server.json("/tokenize", {"prompt": "é,"})["tokens"]
        for prompt in "é,", ids:
            body = SCORED | {"prompt": prompt, "max_tokens": 3}
            whole = server.json(TEXT, body)["choices"][0]
            self.assertEqual(whole["text"], "é,Grüße, wor")
            self.assertEqual(whole["logprobs"]["text_offset"][-4:], [1, 2, 4, 8])
            parts = [event["choices"][0] for event in server.events(TEXT, body)[:-1]]
            self.assertEqual("".join(part["text"] for part in parts), whole["text"])
            for key, column in whole["logprobs"].items():
                cells = [cell for part in parts for cell in (part["logprobs"] or {}).get(key, [])]
                self.assertEqual(cells, column)

    def test_too_many_entries_are_refused(self):
        body = SCORED | {"prompt": [1] * 500, "logprobs": 20, "n": 128}
        self.assertIn("fewer prompts", self.serve().fetch(TEXT, body, status=400).text)


class Tokens(serving.TestCase):
    def test_both_shapes_give_the_ids_of_the_command_and_take_them_back(self):
        for name in "llama", "gemma4":
            model, text = self.model(name), "Grüße, the 😀"
            server = serving.Server(self, model, "--ctx", 64, "-t", 1)
            usual = self.json("tokenize", "-m", model, "-p", text)["tokens"]
            bare = self.json("tokenize", "-m", model, "-p", text, "--no-bos")["tokens"]
            for body, ids in [
                ({"prompt": text}, usual),
                ({"prompt": text, "add_special_tokens": False}, bare),
                ({"content": text}, bare),
                ({"content": text, "add_special": True}, usual),
            ]:
                want = {"count": len(ids), "max_model_len": 64, "tokens": ids, "token_strs": None}
                self.assertEqual(server.json("/tokenize", body), want)
            back = server.json("/detokenize", {"tokens": bare})
            self.assertEqual((back["prompt"], back["content"].lstrip()), (text, text))
            pieces = server.json("/tokenize", {"content": text, "with_pieces": True})["tokens"]
            self.assertEqual(pieces[-1], {"id": bare[-1], "piece": [0x80]})

    def test_the_template_is_shown_and_applied_as_a_chat_would(self):
        server = self.serve("--parallel", 3, "--ctx", 256, "--temp", 0.5)
        prompt = server.json("/apply-template", {"messages": HELLO})["prompt"]
        self.assertEqual(prompt, "<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n")
        tokens = server.json("/tokenize", {"messages": HELLO})
        self.assertEqual(tokens, server.json("/tokenize", {"prompt": prompt}))
        self.assertEqual(tokens["count"], server.chat()["usage"]["prompt_tokens"])
        info, props = server.json("/tokenizer_info"), server.json("/props")
        self.assertEqual({info["chat_template"], props["chat_template"]}, {serving.TEMPLATE})
        end = {"content": info["eos_token"]}
        self.assertEqual(server.json("/tokenize", end)["count"], 1)
        self.assertGreater(server.json("/tokenize", end | {"parse_special": False})["count"], 1)
        settings = props["default_generation_settings"]
        got = props["total_slots"], settings["n_ctx"], settings["params"]["temperature"]
        self.assertEqual(got, (3, 256, 0.5))

    def test_bad_requests_are_named_and_the_key_is_needed(self):
        server, key = self.serve("--api-key", "k"), {"x-api-key": "k"}
        for path, body, field in [
            ("/tokenize", {"text": "a"}, "prompt"),
            ("/detokenize", {}, "tokens"),
            ("/detokenize", {"tokens": [1, 9999]}, "tokens[1]"),
            ("/apply-template", {"messages": []}, "messages"),
        ]:
            self.assertEqual(
                server.json(path, body, status=400, headers=key)["error"]["param"], field
            )
            server.fetch(path, body, status=401)
        for path in "/props", "/tokenizer_info":
            server.fetch(path, status=401)
