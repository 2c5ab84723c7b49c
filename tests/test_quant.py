"""`pulsar quant` writes the right tensors, and loses nothing when it is stopped."""

import json
import resource
import shutil
import signal
import struct

import numpy as np

import harness
from checkpoints import EXPERTS, HIDDEN, TOKENS, WIDTH, Checkpoint
from conformance.formats import F32
from conformance.gguf_writer import Tensor, shard_paths, write_model

PROMPT = list(range(40, 64))
GATE = "blk.0.ffn_gate_exps.weight"


class QuantCase(harness.TestCase):
    def setUp(self):
        self.output = self.scratch / "out.gguf"

    def folder(self, kind="granitemoe", shards=1):
        return Checkpoint(kind).write(self.scratch / kind, shards)

    def quant(self, source, *arguments, output=None, **options):
        return self.pulsar(
            "quant", "-i", source, "-o", output or self.output, *arguments, **options
        )

    def refused(self, source, *arguments, **options):
        message = self.refusal("quant", "-i", source, "-o", self.output, *arguments, **options)
        self.assertFalse(self.output.exists())
        return message

    def tensors(self, path=None):
        """Each tensor's entry by name, with its bytes as `data`."""
        path = path or self.output
        entries, contents = self.json("inspect", path)["tensors"], path.read_bytes()
        return {t["name"]: t | {"data": contents[t["offset"] :][: t["bytes"]]} for t in entries}


@harness.for_each(["llama", "mixtral", "granitemoe", "qwen3_moe"])
class Safetensors(QuantCase):
    def check_every_weight_lands_in_its_place(self, kind):
        checkpoint = Checkpoint(kind)
        self.quant(checkpoint.write(self.scratch / kind, shards=3), "--default", "f32")
        tensors = self.tensors()
        self.assertEqual(set(tensors), set(checkpoint.expected))
        for name, expected in checkpoint.expected.items():
            self.assertEqual(tensors[name]["shape"], list(expected.shape[::-1]), name)
            self.assertTrue(tensors[name]["data"] == expected.tobytes(), name)
        self.assertTrue(np.isfinite(self.logits(self.output, PROMPT)[:, :TOKENS]).all())

    def test_the_tokenizer_is_padded_to_the_embedding(self):
        self.quant(self.folder("llama"))
        keys = self.json("inspect", self.output)["metadata"]
        self.assertEqual(keys["tokenizer.ggml.token_type"][TOKENS - 2 :], [1, 3, 5, 5, 5, 5])
        self.assertEqual(keys["tokenizer.ggml.eos_token_id"], TOKENS - 1)
        self.assertEqual(keys["tokenizer.chat_template"], "{{ 1 }}")

    def test_a_reply_ends_where_transformers_would_end_it(self):
        checkpoint = Checkpoint("llama")
        checkpoint.config["eos_token_id"] = [TOKENS - 1, 7]
        folder = checkpoint.write(self.scratch / "llama")
        for generation, end in [({}, 7), ({"eos_token_id": 8}, 8), ({"eos_token_id": [9]}, 9)]:
            (folder / "generation_config.json").write_text(json.dumps(generation))
            self.quant(folder)
            keys = self.json("inspect", self.output)["metadata"]
            self.assertEqual(keys.get("tokenizer.ggml.eot_token_id"), end)

    def test_llama_3_scaling_becomes_a_divisor_for_each_frequency(self):
        checkpoint = Checkpoint("llama")
        scaling = {"rope_type": "llama3", "factor": 8, "original_max_position_embeddings": 256}
        checkpoint.config["rope_scaling"] = scaling | {"low_freq_factor": 1, "high_freq_factor": 4}
        self.quant(checkpoint.write(self.scratch / "llama"))
        wavelengths = 2 * np.pi * 10000 ** (np.arange(32) / 32)
        blend = (256 / wavelengths - 1) / 3
        between = 1 / ((1 - blend) / 8 + blend)
        expected = np.select([wavelengths < 64, wavelengths > 256], [1, 8], between)
        found = np.frombuffer(self.tensors()["rope_freqs.weight"]["data"], "<f4")
        np.testing.assert_allclose(found, expected, rtol=1e-6)

    def test_the_context_ends_where_mistral_would_start_to_forget(self):
        checkpoint = Checkpoint("llama")
        checkpoint.config.update(model_type="mistral", max_position_embeddings=512)
        for window, context in [(None, 512), (64, 64), (4096, 512)]:
            checkpoint.config["sliding_window"] = window
            self.quant(checkpoint.write(self.scratch / "mistral"))
            keys = self.json("inspect", self.output)["metadata"]
            self.assertEqual(keys["llama.context_length"], context)

    def test_a_checkpoint_that_cannot_be_converted_faithfully_is_refused(self):
        faults = {
            "mamba": lambda c: c.config.update(model_type="mamba"),
            "config.json implies": lambda c: c.config.update(intermediate_size=64),
            "longrope": lambda c: c.config.update(rope_scaling={"type": "longrope"}),
            "model.norm.weight is missing": lambda c: c.stored.pop("model.norm.weight"),
            "model.extra": lambda c: c.draw("model.extra", 4),
            "not finite": lambda c: c.stored["lm_head.weight"].put(5, np.nan),
        }
        for expected, spoil in faults.items():
            checkpoint = Checkpoint("llama")
            spoil(checkpoint)
            self.assertIn(expected, self.refused(checkpoint.write(self.scratch / "llama")))
            self.assertEqual(list(self.scratch.glob("out.*")), [])

    def test_an_index_cannot_name_a_file_outside_the_folder(self):
        index = self.folder(shards=2) / "model.safetensors.index.json"
        index.write_text(index.read_text().replace("model-00002", "../model-00002"))
        self.assertIn("../model-00002", self.refused(index.parent, "--delete-shards"))

    def test_a_folder_that_is_still_downloading_is_refused(self):
        folder = self.folder(shards=3)
        shard = folder / "model-00002-of-00003.safetensors"
        shard.with_name(f"{shard.name}.aria2").touch()
        self.assertIn("unfinished download", self.refused(folder, "--delete-shards"))
        for path in (shard, folder / "model.safetensors.index.json"):
            path.unlink()
        self.assertIn("only 2 of 3 shards", self.refused(folder))

    def test_a_damaged_header_never_crashes_it(self):
        path = self.folder() / "model.safetensors"
        sound = path.read_bytes()
        length = struct.unpack_from("<Q", sound)[0]
        header = json.loads(sound[8 : 8 + length])
        for change in [
            {"dtype": "F8_E4M3"},
            {"dtype": "F32"},
            {"shape": [2**62, 2**62]},
            {"shape": None},
            {"data_offsets": [2**63 - 2, 2**63 - 1]},
            {"data_offsets": [512, 0]},
            {"data_offsets": [0, 512]},
        ]:
            text = json.dumps(header | {"model.norm.weight": header["model.norm.weight"] | change})
            path.write_bytes(struct.pack("<Q", len(text)) + text.encode() + sound[8 + length :])
            self.assertIn("model.safetensors", self.refused(path.parent), change)
        path.write_bytes(sound[:-1])
        self.assertIn("truncated", self.refused(path.parent))


class Recipes(QuantCase):
    def test_rules_apply_in_order_and_a_fallback_warns(self):
        rules = ["--map", "up_exps=q6_k", "--map", "_exps.=q2_k,gate_inp=q4_0"]
        stderr = self.quant(self.folder(), *rules, "--default", "q4_0").stderr
        types = {name: tensor["type"] for name, tensor in self.tensors().items()}
        roles = ["ffn_up_exps", "ffn_gate_exps", "ffn_down_exps", "ffn_gate_inp", "attn_norm"]
        found = [types[f"blk.1.{role}.weight"] for role in roles]
        self.assertEqual(found, ["q6_K", "q2_K", "q4_0", "f32", "f32"])
        self.assertIn(f"q2_K needs rows that are a multiple of 256, not {HIDDEN}", stderr)

    def test_the_matrices_that_steer_a_layer_keep_their_bytes(self):
        for model, parts in [
            ("glm5-next", ["hc_attn_fn", "indexer_compressor_ape", "indexer.attn_k", "ssm_f_a"]),
            ("qwen4exp", ["indexer.q_proj", "indexer.k_proj"]),
            ("deepseek41", ["engram_gate"]),
        ]:
            source = self.model(model)
            self.quant(source, "--default", "q4_0", "--allow-requantize")
            before, after = self.tensors(source), self.tensors()
            self.assertEqual(after["output.weight"]["type"], "q4_0")
            for part in parts:
                name = next(name for name in before if f".{part}." in name)
                self.assertTrue(after[name]["data"] == before[name]["data"], name)

    def test_a_dry_run_writes_nothing_and_gives_the_exact_size(self):
        source = self.folder()
        stdout = self.quant(source, "--dry-run", "--delete-shards").stdout
        self.assertEqual(list(self.scratch.glob("out.*")), [])
        self.quant(source)
        self.assertIn(f"({self.output.stat().st_size} bytes)", stdout)

    def test_the_route_and_the_threads_do_not_change_the_file(self):
        wide, direct = self.scratch / "wide.gguf", self.scratch / "direct.gguf"
        self.quant(self.folder(), "--default", "f16", "--map", ".=bf16", output=wide)
        self.quant(self.folder(), "--default", "q4_K", "-t", 1, output=direct)
        self.quant(wide, "--default", "q4_K", "-t", 5)
        self.assertTrue(self.output.read_bytes() == direct.read_bytes())

    def test_tensors_are_aligned_for_llama_cpp_even_if_the_source_was_not(self):
        source = self.scratch / "packed.gguf"
        tensors = {name: Tensor((8,), F32, np.ones(8, "<f4").view("u1")) for name in "ab"}
        write_model([source], {"general.alignment": 32}, tensors)
        key = b"general.alignment" + struct.pack("<I", 4)
        source.write_bytes(source.read_bytes().replace(key + b"\x20", key + b"\x08"))
        self.assertEqual(self.json("inspect", source)["metadata"]["general.alignment"], 8)
        self.quant(source)
        self.assertEqual([tensor["offset"] % 32 for tensor in self.tensors().values()], [0, 0])
        self.assertNotIn("general.alignment", self.json("inspect", self.output)["metadata"])

    def test_a_quantized_source_needs_the_flag(self):
        source = self.model("quant-q4_K")
        self.assertIn("--allow-requantize", self.refused(source))
        self.quant(source, "--allow-requantize", "--default", "f32")
        before, after = self.logits(source, PROMPT), self.logits(self.output, PROMPT)
        self.assertGreater(np.corrcoef(before.ravel(), after.ravel())[0, 1], 0.99)

    def test_the_input_is_never_overwritten(self):
        source = self.model("llama-f32")
        before, link = source.read_bytes(), self.scratch / "link.gguf"
        link.symlink_to(source)
        for output in (source, link, source.parent / ".." / source.parent.name / source.name):
            self.assertIn("overwrite", self.refusal("quant", "-i", source, "-o", output))
        self.assertTrue(source.read_bytes() == before)


class Importance(QuantCase):
    def setUp(self):
        super().setUp()
        self.wide, self.text = self.scratch / "wide.gguf", self.scratch / "text.txt"
        self.quant(self.folder(), "--default", "f32", output=self.wide)
        self.text.write_text("The quick brown fox jumps over the lazy dog. " * 4)

    def collect(self, name, *arguments):
        path = self.scratch / name
        done = self.pulsar("imatrix", "-m", self.wide, "-f", self.text, "-o", path, *arguments)
        return path, done.stderr

    def floats(self, path):
        return {name: np.frombuffer(t["data"], "<f4") for name, t in self.tensors(path).items()}

    def test_the_first_layer_sees_the_normed_embeddings(self):
        self.text.write_text("XYZ!" * 5)
        found = self.floats(self.collect("matrix.gguf", "--ctx", 8)[0])
        weights = Checkpoint("granitemoe").expected
        x = weights["token_embd.weight"][list(self.text.read_bytes())]
        x = x / np.sqrt((x * x).mean(1, keepdims=True) + 1e-5) * weights["blk.0.attn_norm.weight"]
        np.testing.assert_allclose(found["blk.0.attn_q.weight.in_sum2"], (x * x).sum(0), rtol=1e-4)
        self.assertEqual(found["blk.0.attn_q.weight.counts"], [20])
        self.assertEqual(found["blk.1.ffn_down_exps.weight.counts"].sum(), 2 * 20)

    def test_either_line_ending_gives_the_same_matrix(self):
        matrices = []
        for ending in b"\n", b"\r\n":
            self.text.write_bytes(ending.join([b"One", b"two", b""]))
            matrices.append(self.collect("matrix.gguf")[0].read_bytes())
        self.assertEqual(*matrices)

    def test_unseen_experts_are_listed_and_still_quantized(self):
        self.text.write_text("X")
        path, stderr = self.collect("matrix.gguf")
        unseen = np.flatnonzero(self.floats(path)[f"{GATE}.counts"] == 0)
        self.assertIn(f"layer 0: {unseen[0]}, {unseen[1]}\n", stderr)
        self.quant(self.wide, "--map", "_exps.=iq2_xxs", "--imatrix", path)
        self.assertTrue(np.isfinite(self.logits(self.output, PROMPT)[:, :TOKENS]).all())

    def test_both_file_formats_give_the_same_model(self):
        results = []
        for name in ("matrix.gguf", "matrix.dat"):
            done = self.quant(self.wide, "--default", "iq2_xxs", "--imatrix", self.collect(name)[0])
            self.assertIn("token_embd.weight: falling back to q2_K", done.stderr)
            results.append(np.frombuffer(self.tensors()[GATE]["data"], "u1"))
        # One holds sums and the other means, so a near tie may go either way.
        self.assertGreater((results[0] == results[1]).mean(), 0.99)

    def test_each_expert_gets_its_own_importance(self):
        values = np.ones((EXPERTS, WIDTH), "<f4")
        path, results = self.scratch / "matrix.dat", []
        for boost in (1, 100):
            values[2, ::9] = boost
            head = struct.pack(f"<ii{len(GATE)}sii", 1, len(GATE), GATE.encode(), 1, values.size)
            path.write_bytes(head + values.tobytes())
            self.quant(self.wide, "--default", "q2_K", "--imatrix", path)
            results.append(np.frombuffer(self.tensors()[GATE]["data"], "u1").reshape(EXPERTS, -1))
        self.assertEqual(list((results[0] != results[1]).any(1)), [False, False, True, False])

    def test_a_missing_damaged_or_foreign_matrix_is_refused(self):
        self.assertIn("--imatrix", self.refused(self.wide, "--default", "iq2_xxs", status=2))
        path, _ = self.collect("matrix.dat")
        self.assertIn(
            "this model",
            self.refused(self.model("qwen3moe"), "--imatrix", path, "--allow-requantize"),
        )
        path.write_bytes(path.read_bytes()[:5000])
        for wrong in (path, self.wide, self.text):
            self.assertIn("not an importance matrix", self.refused(self.wide, "--imatrix", wrong))


@harness.for_each(["gguf", "safetensors"])
class Shards(QuantCase):
    """The shards wait in `remote`. The local folder's name would break a command pasted together."""

    def prepare(self, kind):
        self.remote, self.local = self.scratch / "remote", self.scratch / "a b;$(exit 1)'\""
        self.local.mkdir()
        checkpoint = Checkpoint("qwen3_moe")
        if kind == "safetensors":
            checkpoint.write(self.remote, shards=4)
            for path in self.remote.glob("*.json"):
                shutil.copy(path, self.local)
            self.source = self.local
        else:
            self.remote.mkdir()
            tensors = {
                name: Tensor(values.shape[::-1], F32, values.ravel().view("u1"))
                for name, values in checkpoint.expected.items()
            }
            write_model(shard_paths(self.remote, "m", 4), {"general.architecture": "x"}, tensors)
            self.source = shard_paths(self.local, "m", 4)[0]
        self.shards = sorted(path.name for path in self.remote.glob(f"*.{kind}"))
        for name in self.shards:
            shutil.copy(self.remote / name, self.local)
        self.quant(self.source)
        self.expected = self.output.read_bytes()
        for path in (self.output, *self.local.glob(f"*.{kind}")):
            path.unlink()

    def streaming(self, on_third=":"):
        """The command logs each shard, and fails if an earlier one is still on disk."""
        command = (
            f'name=$(basename {{}}); echo "$name" >> {self.scratch}/log; '
            'ls "$(dirname {})" | grep -v "$name" | grep -q -- -of- && exit 9; '
            f'case "$name" in *00003-of*) {on_third};; esac; cp {self.remote}/"$name" {{}}'
        )
        return ["--fetch-cmd", command, "--delete-shards"]

    def assert_finished(self, fetched):
        self.assertTrue(self.output.read_bytes() == self.expected)
        self.assertEqual(
            (self.scratch / "log").read_text().split(), [self.shards[n] for n in fetched]
        )
        self.assertEqual(list(self.local.glob("*-of-*")), [])
        self.assertEqual(list(self.scratch.glob("out.*")), [self.output])

    def check_one_shard_at_a_time_gives_the_same_file(self, kind):
        self.prepare(kind)
        self.quant(self.source, *self.streaming())
        self.assert_finished([0, 1, 2, 3])

    def check_a_run_killed_in_a_download_fetches_that_shard_again(self, kind):
        self.prepare(kind)
        unfinished = f'cp {self.remote}/"$name" {{}}; truncate -s -999 {{}}; truncate -s +999 {{}}'
        killing = self.streaming(f"{unfinished}; kill -9 $PPID; exit")
        self.quant(self.source, *killing, status=-signal.SIGKILL)
        self.assertFalse(self.output.exists())
        self.quant(self.source, *self.streaming())
        self.assert_finished([0, 1, 2, 2, 3])

    def check_another_recipe_does_not_cost_the_work_done(self, kind):
        self.prepare(kind)
        self.assertIn("--fetch-cmd failed", self.refused(self.source, *self.streaming("exit 3")))
        other = [*self.streaming(), "--default", "q4_0"]
        self.assertIn("cannot resume", self.refused(self.source, *other))
        self.quant(self.source, *self.streaming())
        self.assert_finished([0, 1, 2, 2, 3])

    def check_nothing_is_deleted_while_a_shard_is_missing(self, kind):
        self.prepare(kind)
        for name in self.shards[:3]:
            shutil.copy(self.remote / name, self.local)
        self.assertIn(f"{self.shards[3]} is missing", self.refused(self.source, "--delete-shards"))
        self.assertEqual(len(list(self.local.glob("*-of-*"))), 3)

    def test_the_folder_to_fetch_into_need_not_exist(self):
        self.prepare("gguf")
        self.local.rmdir()
        self.quant(self.source, *self.streaming())
        self.assert_finished([0, 1, 2, 3])

    def test_a_run_that_could_not_write_keeps_its_shard_and_resumes(self):
        self.prepare("gguf")

        def limit_files():
            signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
            resource.setrlimit(resource.RLIMIT_FSIZE, (len(self.expected) - 64, -1))

        streaming = self.streaming()
        streaming[1] = f"ulimit -S -f unlimited; {streaming[1]}"
        self.assertIn("cannot write", self.refused(self.source, *streaming, preexec_fn=limit_files))
        self.assertTrue((self.local / self.shards[3]).exists())
        self.quant(self.source, *streaming)
        self.assert_finished([0, 1, 2, 3])
