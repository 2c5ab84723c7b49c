"""`pulsar quant` keeps damaged or changed sources out of its output, and each cure that it names
works, also once shards have been deleted."""

import os
import re
import shutil
from unittest import mock

import numpy as np

import checkpoints
import harness
from conformance.formats import F32
from conformance.gguf_writer import Tensor, shard_paths, write_model

JOURNALS = harness.TESTS / "journals"
TINY = {"WIDTH": 32, "HEAD_WIDTH": 8, "HIDDEN": 32, "LAYERS": 1}


class Waves(checkpoints.Checkpoint):
    """Weights that depend on no generator of random numbers, for stored partial outputs."""

    def draw(self, name, *shape):
        steps = np.arange(np.prod(shape)) * (2 * len(self.stored) + 37) % 101
        self.stored[name] = ((steps - 50.5) / 128).astype("<f4").reshape(shape)
        return self.stored[name]


def write_source(folder, kind, checkpoint):
    """Returns what to give `-i`, and the three shards."""
    if kind == "safetensors":
        return checkpoint.write(folder, shards=3), sorted(folder.glob("*.safetensors"))
    folder.mkdir(exist_ok=True)
    tensors = {
        name: Tensor(values.shape[::-1], F32, np.ascontiguousarray(values).ravel().view("u1"))
        for name, values in checkpoint.expected.items()
    }
    shards = shard_paths(folder, "m", 3)
    write_model(shards, {"general.architecture": "x", "x.block_count": 2}, tensors)
    return shards[0], shards


def write_tiny_source(folder, kind):
    with mock.patch.multiple(checkpoints, **TINY):
        return write_source(folder, kind, Waves("qwen3_moe"))


def overwrite(path, offset, data):
    with open(path, "r+b") as file:
        file.seek(offset)
        file.write(data)


def punch(path, offset, length):
    data = path.read_bytes()
    with open(path, "wb") as file:
        file.write(data[:offset])
        file.seek(offset + length)
        file.write(data[offset + length :])


DAMAGE = {
    "hole": lambda path: punch(path, 49 * 4096, 1 << 17),
    "zeros": lambda path: overwrite(path, 49 * 4096, bytes(1 << 17)),
    "nan": lambda path: overwrite(path, 49 * 4096, b"\xff" * 8),
    "restart": lambda path: path.write_bytes(path.read_bytes()[:99999] + path.read_bytes()),
}


@harness.for_each(["gguf", "safetensors"])
class Sources(harness.TestCase):
    def prepare(self, kind, change=lambda checkpoint: None):
        checkpoint = checkpoints.Checkpoint("qwen3_moe")
        change(checkpoint)
        self.use(*write_source(self.scratch / "local", kind, checkpoint))

    def use(self, source, shards):
        self.source, self.shards, self.output = source, shards, self.scratch / "out.gguf"
        self.remote = self.scratch / "remote"
        shutil.copytree(shards[0].parent, self.remote, dirs_exist_ok=True)
        # As a downloader does, it leaves a file that is there alone.
        self.fetching = ["--fetch-cmd", f"test -e {{}} || cp {self.remote}/$(basename {{}}) {{}}"]

    def quant(self, *flags):
        return self.pulsar("quant", "-i", self.source, "-o", self.output, *flags).stderr

    def refused(self, *flags):
        message = self.refusal("quant", "-i", self.source, "-o", self.output, *flags)
        self.assertFalse(self.output.exists())
        return message

    def direct(self, *flags):
        """What a run without trouble writes."""
        self.quant(*flags)
        contents = self.output.read_bytes()
        self.output.unlink()
        return contents

    def assert_wrote(self, expected):
        self.assertTrue(self.output.read_bytes() == expected)
        self.assertEqual(list(self.scratch.glob("out.*")), [self.output])
        self.output.unlink()

    def stop_before_the_last(self, *flags):
        self.shards[2].unlink()
        self.assertIn("--fetch-cmd failed", self.refused("--fetch-cmd", "false", *flags))
        shutil.copy(self.remote / self.shards[2].name, self.shards[2])

    def check_a_damaged_shard_is_refused_or_fetched_again(self, kind):
        self.prepare(kind)
        expected = self.direct()
        for name, damage in DAMAGE.items():
            with self.subTest(name):
                damage(self.shards[1])
                self.assertIn(self.shards[1].name, self.refused())
                self.assertIn("fetching", self.quant(*self.fetching))
                self.assert_wrote(expected)
                self.assertEqual(list(self.scratch.glob("local/*.damaged")), [])

    def check_a_shard_that_stays_damaged_is_given_up_and_can_be_replaced(self, kind):
        self.prepare(kind)
        expected, sound = self.direct(), self.shards[1].read_bytes()
        for path in (self.shards[1], self.remote / self.shards[1].name):
            DAMAGE["zeros"](path)
        self.assertIn("damaged", self.refused(*self.fetching, "--delete-shards"))
        self.assertEqual([shard.exists() for shard in self.shards], [False, True, True])
        self.shards[1].write_bytes(sound)
        self.quant("--delete-shards")
        self.assert_wrote(expected)

    def check_rows_of_padding_are_no_damage(self, kind):
        self.prepare(kind, lambda checkpoint: checkpoint.expected["output.weight"][100:].fill(0))
        self.assertIn("wrote", self.quant())

    def check_nothing_is_deleted_before_a_rule_that_matches_nothing_is_found(self, kind):
        self.prepare(kind)
        expected, typo = self.direct(), ["--map", "_exp.=q4_0", "--delete-shards"]
        self.assertIn("_exp.=q4_0 matches no tensor", self.refused(*typo))
        self.shards[2].unlink()
        self.assertIn("_exp.=q4_0 matches no tensor", self.refused(*typo, *self.fetching))
        self.assertTrue(self.shards[0].exists() and self.shards[1].exists())
        self.quant("--delete-shards", *self.fetching)
        self.assert_wrote(expected)
        self.assertFalse(any(shard.exists() for shard in self.shards))

    def test_a_rule_for_a_later_layer_does_not_hold_the_shards(self):
        self.prepare("gguf")
        self.stop_before_the_last("--map", "blk.1.ffn_down_exps.=f16", "--delete-shards")
        self.assertFalse(self.shards[1].exists())

    def check_the_cure_for_a_large_value_works_after_deleting(self, kind):
        for name, default in [("blk.1.attn_q.weight", "f16"), ("output.weight", "q8_0")]:

            def enlarge(checkpoint, name=name):
                stored = "lm_head" if name == "output.weight" else "model.layers.1.self_attn.q_proj"
                for values in (checkpoint.expected[name], checkpoint.stored[f"{stored}.weight"]):
                    values[0, 0] = 2.0**17
                # The tensor goes into the second safetensors shard.
                first, *rest = (key for key in checkpoint.stored if key != f"{stored}.weight")
                order = [first, f"{stored}.weight", *rest]
                checkpoint.stored = {key: checkpoint.stored[key] for key in order}

            self.prepare(kind, enlarge)
            flags = ["--map", "_exps.=q4_0", "--default", default]
            expected = self.direct("--map", f"^{name}=bf16", *flags)
            cure = re.search(r"--map \S+", self.refused(*flags, "--delete-shards"))[0].split()
            self.assertFalse(self.shards[0].exists())
            self.assertIn("resuming", self.quant(*cure, *flags, "--delete-shards"))
            self.assert_wrote(expected)

    def test_experts_can_be_widened_when_some_came_from_a_deleted_shard(self):
        def enlarge(checkpoint):
            late = list(checkpoint.stored)[2::3]
            checkpoint.stored[next(key for key in late if "experts" in key)][0, 0] = 2.0**17

        self.prepare("safetensors", enlarge)
        cure = re.search(r"--map \S+", self.refused("--default", "f16", "--delete-shards"))[0]
        stderr = self.quant(*cure.split(), "--default", "f16")
        self.assertIn("keeps the precision of f16", stderr)
        resumed = self.output.read_bytes()
        shutil.copytree(self.remote, self.source, dirs_exist_ok=True)
        expected = self.direct(*cure.split(), "--default", "f16")
        self.assertEqual(len(resumed), len(expected))
        # Only weights that are subnormal in f16 can differ.
        self.assertLess((np.frombuffer(resumed, "u1") != np.frombuffer(expected, "u1")).sum(), 200)

    def check_a_change_of_one_bit_is_noticed(self, kind):
        self.prepare(kind)
        self.stop_before_the_last()
        shard, place = self.shards[1], 50 * 4096 + 2002
        before = shard.stat()
        overwrite(shard, place, bytes([shard.read_bytes()[place] ^ 1]))
        os.utime(shard, ns=(before.st_atime_ns, before.st_mtime_ns))
        self.assertIn(f"starting over: {shard} has changed", self.quant())
        resumed = self.output.read_bytes()
        self.assertTrue(resumed == self.direct())

    def check_a_shard_that_was_only_downloaded_again_is_no_change(self, kind):
        self.prepare(kind)
        expected = self.direct()
        self.stop_before_the_last("--delete-shards")
        shutil.copy(self.remote / self.shards[1].name, self.shards[1])
        overwrite(self.shards[1], 50 * 4096, b"\1\1")
        self.assertIn("move it away", self.refused())
        shutil.copy(self.remote / self.shards[1].name, self.shards[1])
        self.assertIn("resuming with 2 of 3", self.quant())
        self.assert_wrote(expected)

    def test_shards_without_an_index_stay_until_the_end(self):
        self.prepare("safetensors")
        (self.source / "model.safetensors.index.json").unlink()
        DAMAGE["nan"](self.shards[2])
        self.refused("--delete-shards")
        self.assertTrue(all(shard.exists() for shard in self.shards))

    def test_a_stream_is_refused_as_the_output(self):
        self.prepare("gguf")
        for name in ("-", "/dev/stdout"):
            message = self.refusal("quant", "-i", self.source, "-o", name, cwd=self.scratch)
            self.assertIn("is not a file", message)

    def check_journal_1_resumes(self, kind):
        """The release of that version was stopped after two shards of three."""
        for deleted in (0, 2):
            self.use(*write_tiny_source(self.scratch / "local", kind))
            expected = self.direct("--map", "_exps.=q4_0")
            for suffix in ("journal", "partial"):
                shutil.copy(JOURNALS / f"1-{kind}.{suffix}", f"{self.output}.{suffix}")
            for shard in self.shards[:deleted]:
                shard.unlink()
            if deleted:
                self.assertIn("cannot resume", self.refused("--default", "f16"))
            self.assertIn("resuming with 2 of 3", self.quant("--map", "_exps.=q4_0"))
            self.assert_wrote(expected)
