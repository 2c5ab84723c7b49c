"""Models that see: their logits, the command line, and where the encoder goes."""

import json
import re
import shlex
import shutil

import harness
import numpy as np
import pictures
import seeing
from conformance.compare import by_position
from conformance.gguf_writer import write_model
from test_gpu_faults import machine

FEW_TOKENS = ("--image-tokens", seeing.MOST_TOKENS)
# llama.cpp's GELU, our caches and a card's products round to halves.
LIMIT = 0.004


class Case(harness.TestCase):
    def see(self, name, *arguments, prompt=1, model=None, images=None, **options):
        """The logits after one of the prompts."""
        text, count = seeing.prompts(seeing.CASES[name][0].mark)[prompt]
        model, dump = model or seeing.write(name, self.scratch), self.scratch / "logits.json"
        for image in images or seeing.files(name, self.scratch)[:count]:
            arguments += ("--image", image)
        run = ("-m", model, "-p", text, "--dump-logits", dump, *FEW_TOKENS, *arguments)
        self.log = self.pulsar(*run, **options).stderr
        return np.array(json.loads(dump.read_text()), np.float32)


@harness.on_each_backend
@harness.for_each(seeing.CASES)
class Conformance(Case):
    def check_logits_match_llama_cpp(self, name):
        model = seeing.write(name, self.scratch)
        got = np.stack([self.see(name, prompt=prompt, model=model) for prompt in range(2)])
        self.assertLess(by_position(got, seeing.reference(name)).max(), LIMIT)


@harness.on_each_backend
class Bounds(Case):
    def test_an_infinite_or_absent_bound_clips_nothing(self):
        name = "gemma4-clipped"
        model = seeing.write(name, self.scratch)

        def seen(bound, **options):
            weights = seeing.CASES[name][0].build(64)
            for end, sign in ("input_min", -1), ("input_max", 1), ("output_max", 1):
                del weights.tensors[key := f"v.blk.0.attn_v.{end}"]
                if bound:
                    weights.exact(key, np.array([sign * bound], np.float32))
            write_model([self.scratch / "mmproj-F16.gguf"], weights.metadata, weights.tensors)
            return self.see(name, prompt=0, model=model, **options)

        want = seen(1e30)
        self.assertGreater(np.abs(seen(1) - want).max(), 0)
        for bound in np.inf, None:
            np.testing.assert_array_equal(seen(bound), want)
        for bound in np.nan, -np.inf:
            seen(bound, status=1)
            self.assertIn("the bounds of v.blk.0.attn_v.input are", self.log)


@harness.on_each_backend
class SameBits(Case):
    def test_a_chunk_may_end_inside_a_picture_that_is_read_in_order(self):
        want = self.see("qwen4exp", "--batch", 512)
        np.testing.assert_array_equal(self.see("qwen4exp", "--batch", 17), want)
        decoded = self.see("qwen4exp", "--batch", 1)
        self.assertLess(by_position(decoded[None], want[None])[0], 2 * LIMIT)

    def test_no_chunk_ends_inside_a_picture_that_is_read_both_ways(self):
        model = seeing.write("gemma4-clipped", self.scratch)
        want = self.see("gemma4-clipped", model=model)
        for flags in [(), ("--cache-gb", 0, "--dev-cache-gb", 0)]:
            got = self.see("gemma4-clipped", "--batch", 72, *flags, model=model)
            np.testing.assert_array_equal(got, want)


@harness.on_cuda
class Watchdog(Case):
    def test_an_encoders_launches_are_cut_by_the_limit_and_no_bit_changes(self):
        # It has 140 patches, which is two blocks of queries in each of two layers.
        (image := self.scratch / "large.png").write_bytes(pictures.png(pictures.scene(56, 40)))
        traced, logits, launches = machine(TRACE=1), [], []
        for limit in ("--launch-ms", 1e6), ("--launch-ms", 1e-6):
            logits.append(self.see("qwen35moe", *limit, prompt=0, images=[image], env=traced))
            encoder = self.log.partition("patch_inputs")[2].rpartition("patch_rows")[0]
            launches.append((encoder.count("patch_attention"), encoder.partition("patch_att")[0]))
        np.testing.assert_array_equal(*logits)
        if self.backend == "emulated":
            (attention, whole), (cut_attention, cut) = launches
            self.assertEqual((attention, cut_attention), (2, 4))
            # Those of the two frames, and of the first queries, keys and values.
            self.assertEqual((whole.count("_gemm"), cut.count("_gemm")), (3, 3 * 140))


@harness.on_cuda
class Placement(Case):
    def site(self, model, *flags):
        plan = self.json("plan", "-m", model, *FEW_TOKENS, *flags)
        return plan["encoder"], plan["devices"][0]

    def test_where_vram_is_short_a_picture_borrows_from_the_expert_cache(self):
        model = seeing.write("qwen35moe", self.scratch, experts=128, expert_width=256)
        want = self.see("qwen35moe", model=model)
        self.assertRegex(self.log, "on GPU 0, with .* of VRAM")
        sizes = (("--ctx", 256, "--devices", f"0:{mib}MiB") for mib in range(8, 1024, 8))
        plans = (
            (flags, self.pulsar("plan", "-m", model, *FEW_TOKENS, *flags, status=(0, 1)))
            for flags in sizes
        )
        short = next(flags for flags, plan in plans if "borrows up to" in plan.stdout)
        (site, device), (_, blind) = (
            self.site(model, *short),
            self.site(model, *short, "--no-mmproj"),
        )
        self.assertEqual((site["vram_bytes"], device), (0, blind))
        np.testing.assert_array_equal(self.see("qwen35moe", *short, model=model), want)
        self.assertIn("borrows up to", self.log)


class CommandLine(Case):
    def setUp(self):
        self.tiny = seeing.write("llama", self.scratch, seeing.TILED)
        self.encoder, self.image = self.scratch / "mmproj-F16.gguf", self.scratch / "a b.png"
        self.image.write_bytes(pictures.png(pictures.scene(40, 20)))
        self.ask = ("-m", self.tiny, "--image", self.image, "-p", "hi", "-n", 1)

    def spelled(self, tokens):
        names = seeing.tokens_of("llama", seeing.TILED)
        return "".join(names[token] for token in tokens).replace("Ċ", "\n")

    def test_a_picture_goes_into_a_message_as_tiles_and_a_view_of_the_whole(self):
        fence, tile = "<fake_token_around_image>", "<image>" * 16
        tiles = f"{fence}<row_1_col_1>{tile}{fence}<row_1_col_2>{tile}\n\n"
        want = f"<|im_start|>user\n{tiles}{fence}<global-img>{tile}{fence}hi<|im_end|>\n"
        self.assertIn(want, self.spelled(self.json(*self.ask)["prompt_tokens"]))

    def test_a_template_that_takes_only_parts_gets_them_and_writes_the_mark(self):
        (template := self.scratch / "parts.jinja").write_text(
            "{% for m in messages %}{% for part in m.content %}"
            "{{ '[<image>]' if part.type == 'image' else part.text }}{% endfor %}{% endfor %}"
        )
        tokens = self.json(*self.ask, "--template-file", template)["prompt_tokens"]
        self.assertRegex(self.spelled(tokens), r"(?s)^\[<fake_token.*image>\]hi$")

    def test_the_chat_attaches_a_picture_and_encodes_it_once(self):
        typed = f"/image '{self.image}'\nhi\nmore\n"
        lines = self.pulsar("-m", self.tiny, "--chat", "-n", 2, "--json", stdin=typed).stdout
        first, second = map(json.loads, lines.splitlines())
        self.assertGreater(first["timings"]["encode_s"], 0)
        self.assertEqual(second["timings"]["encode_s"], 0)
        self.assertGreaterEqual(second["reused_tokens"], len(first["prompt_tokens"]))
        done = self.pulsar("-m", self.tiny, "--chat", stdin="/image absent.png\n", status=1)
        self.assertIn("absent.png: No such file", done.stderr)

    def test_a_picture_waits_for_a_message_that_is_sent(self):
        chat, attach = ("-m", self.tiny, "--chat", "-n", 1, "--ctx", 256), f"/image {self.image}\n"
        for between, tiles in ("", 3), ("/detach\n", 0), ("/clear\n", 0):
            reply = self.json(*chat, stdin=f"{attach}{'1' * 256}\n{between}hi\n", status=1)
            self.assertEqual(self.spelled(reply["prompt_tokens"]).count("<image>"), 16 * tiles)
        self.assertIn("never sent", self.refusal(*chat, stdin=f"hi\n{attach}"))

    def test_a_picture_is_not_encoded_again_after_other_text_and_no_bit_changes(self):
        chat, last = ("-m", self.tiny, "--chat", "-n", 8, "--seed", 1, "--json"), "so\n{0}hi\n"

        def replies(typed):
            lines = self.pulsar(*chat, stdin=typed.format(f"/image {self.image}\n")).stdout
            return list(map(json.loads, lines.splitlines()))

        again, fresh = replies("{0}hi\n/clear\n" + last)[-1], replies(last)[-1]
        self.assertEqual(again["timings"]["encode_s"], 0)
        self.assertGreater(fresh["timings"]["encode_s"], 0)
        self.assertEqual(again["text"], fresh["text"])

    def test_a_file_that_does_not_say_has_four_tiles_across(self):
        weights = seeing.TILED.build(64)
        del weights.metadata["clip.vision.preproc_image_size"]
        write_model([self.encoder], weights.metadata, weights.tensors)
        prompt = self.spelled(self.json(*self.ask, "--ctx", 512)["prompt_tokens"])
        self.assertEqual(re.findall(r"<row_(\d)_col_(\d)>", prompt)[-1], ("2", "4"))

    def test_the_chat_takes_a_name_however_a_terminal_writes_it(self):
        odd = self.image.rename(self.scratch / "it's 9\u202fPM (1) 50%.png")
        other = shutil.copyfile(odd, self.scratch / "a.png")
        escaped = re.sub(r"([ '()])", r"\\\1", str(odd))
        names = [odd, shlex.quote(str(odd)), f'"{odd}" ', f"“{odd}”", escaped, odd.as_uri()]
        names += [f"~/{odd.name}", f"{escaped} '{other}'"]
        chat, home = ("-m", self.tiny, "--chat"), {"HOME": str(self.scratch)}
        typed = "".join(f"/image {name}\r\n" for name in names) + "/detach\n"
        done = self.pulsar(*chat, stdin=typed, env=home)
        self.assertEqual(done.stderr.count("tokens goes with the next message"), len(names) + 1)
        for typed, cause in [
            (f"{other} what is it?", "a line of its own"),
            ("no such.png", "no such.png: No such file"),
            (f"https://{other}", "download the picture"),
        ]:
            done = self.pulsar(*chat, stdin=f"/image {typed}\n", status=1)
            self.assertIn(cause, done.stderr)
            self.assertNotIn("goes with the next message", done.stderr)

    def test_a_saved_state_serves_the_same_picture_and_no_other(self):
        ask = (*self.ask, "--state-dir", self.scratch / "states")
        self.json(*ask)
        self.assertEqual(self.json(*ask)["timings"]["encode_s"], 0)
        self.image.write_bytes(pictures.png(pictures.scene(40, 20, seed=1)))
        self.assertLess(self.json(*ask)["reused_tokens"], 12)

    def test_an_encoder_that_could_be_another_models_is_not_taken(self):
        shutil.copyfile(self.tiny, self.scratch / "llama-Q8_0.gguf")
        self.pulsar(*self.ask)
        shutil.copyfile(self.tiny, self.scratch / "other-Q8_0.gguf")
        self.assertIn("--mmproj", self.refusal(*self.ask))
        self.pulsar(*self.ask, "--mmproj", self.encoder)
        self.encoder.rename(self.scratch / "mmproj-llama-f16.gguf")
        self.pulsar(*self.ask)

    def test_a_models_name_need_not_end_in_gguf(self):
        self.encoder.rename(self.scratch / "mmproj-small.gguf")
        self.pulsar("-m", self.tiny.rename(self.scratch / "small"), *self.ask[2:])

    def test_a_name_counts_for_more_than_a_title_that_a_fine_tune_shares(self):
        weights, title = seeing.text_model("llama", seeing.TILED), {"general.name": "Base"}
        write_model([self.tiny], weights.metadata | title, weights.tensors)
        shutil.copyfile(self.tiny, self.scratch / "base.gguf")
        self.encoder.unlink()
        weights = seeing.TILED.build(64)
        theirs = self.scratch / "mmproj-base-F16.gguf"
        write_model([theirs], weights.metadata | title, weights.tensors)
        self.assertIn("--mmproj", self.refusal(*self.ask))
        (self.scratch / "base.gguf").unlink()
        shutil.copyfile(theirs, self.scratch / "mmproj-llama-F32.gguf")
        self.assertIn("mmproj-llama-F32", self.pulsar(*self.ask).stderr)

    def test_a_repositorys_encoder_serves_a_variant_of_its_model(self):
        (snapshot := self.scratch / "snapshots/1").mkdir(parents=True)
        self.encoder.rename(snapshot / "mmproj-llama-f16.gguf")
        self.pulsar("-m", self.tiny.rename(snapshot / "llama-qat-Q4_0.gguf"), *self.ask[2:])

    def test_an_encoder_that_does_not_fit_is_refused_by_name(self):
        def changed(change, width=64):
            change(weights := seeing.TILED.build(width))
            write_model([self.encoder], weights.metadata, weights.tensors)
            return self.refusal(*self.ask)

        self.assertIn("rows of 32, and the model takes 64", changed(lambda _: None, 32))
        self.assertIn("v.extra", changed(lambda w: w.noise("v.extra", 4, deviation=1)))
        self.assertIn("v.blk.1.ln2.weight", changed(lambda w: w.tensors.pop("v.blk.1.ln2.weight")))
        for kind, cause in [("gemma4v", "with a llama model"), ("pixtral", "projector 'pixtral'")]:
            key = {"clip.projector_type": kind}
            self.assertIn(cause, changed(lambda w, key=key: w.metadata.update(key)))
        chat = self.pulsar("-m", self.tiny, "--chat", "-n", 1, stdin="hi\n")
        self.assertIn("pictures are off", chat.stderr)

    def test_an_encoder_in_the_models_place_is_named(self):
        self.assertIn("this one with --mmproj", self.refusal("-m", self.encoder, "-p", "hi"))

    def test_a_batch_too_small_for_a_picture_is_refused(self):
        model = seeing.write("gemma4", self.scratch)
        ask = ("-m", model, "--mmproj", self.encoder, *self.ask[2:], "--batch", 64)
        self.assertRegex(self.refusal(*ask), r"use --batch 2\d\d or more")
        chat, typed = ("-m", model, "--chat", "-n", 1, "--json"), f"/image {self.image}\nhi\n"
        done = self.pulsar(*chat, "--mmproj", self.encoder, "--batch", 64, stdin=typed, status=1)
        self.assertIn("use --batch", done.stderr)
        self.assertEqual(json.loads(done.stdout)["generated_tokens"], 1)
