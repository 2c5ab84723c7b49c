"""An output never replaces what its run reads, or what the shell opened for it."""

import json
import os
import subprocess

import harness


class Outputs(harness.TestCase):
    def test_none_replaces_an_input_under_any_name(self):
        model, notes, link = self.model("qwen3moe"), self.scratch / "notes", self.scratch / "link"
        self.pulsar("-m", model, "-p", "a")
        census = model.with_name(f"{model.name}.warm")
        notes.write_bytes(census.read_bytes())
        os.link(notes, link)
        before = [path.read_bytes() for path in (notes, census)]
        for command in [
            ["-f", notes, "--dump-logits", link],
            ["-p", "a", "--hotlist", notes, "--dump-logits", link],
            ["-p", "a", "--dump-logits", census],
            ["imatrix", "-f", notes, "-o", link],
            ["imatrix", "-f", notes, "-o", census],
            ["hotlist", "-o", census],
        ]:
            self.assertIn("would overwrite the input", self.refusal(*command, "-m", model))
        with notes.open() as stdin:
            command = [harness.BINARY, "-m", model, "-f", "-", "--dump-logits", notes]
            done = subprocess.run(command, stdin=stdin, env=self.environment(), capture_output=True)
        self.assertIn(b"would overwrite the input", done.stderr)
        self.assertEqual([path.read_bytes() for path in (notes, census)], before)

    def test_stdout_is_written_to_and_not_replaced(self):
        model, log = self.model("llama"), self.scratch / "log"
        for name in ["-", "/dev/stdout", "/dev/fd/1"]:
            log.write_text("earlier\n")
            with log.open("a") as stdout:
                command = [harness.BINARY, "-m", model, "-p", "a", "--dump-logits", name]
                options = {"env": self.environment(), "stderr": subprocess.DEVNULL}
                subprocess.run(command, stdout=stdout, check=True, **options)
            earlier, logits = log.read_text().splitlines()
            self.assertEqual((earlier, type(json.loads(logits))), ("earlier", list))

    def test_no_writer_takes_a_dash_for_a_name(self):
        model, folder = self.model("qwen3moe"), self.scratch / "empty"
        self.pulsar("-m", model, "-p", "a")
        folder.mkdir()
        synth = ["synth", "a3b", "--sparse", "--layers", "1"]
        for command, writes in [
            (["hotlist", "-m", model], True),
            (["imatrix", "-m", model, "-f", __file__, "--ctx", "16", "--chunks", "1"], True),
            (["quant", "-i", model], False),
            (synth, False),
            ([*synth, "--shards", "2"], False),
        ]:
            options = {"cwd": folder, "env": self.environment(), "capture_output": True}
            done = subprocess.run([harness.BINARY, *command, "-o", "-"], **options)
            self.assertEqual((done.returncode == 0, bool(done.stdout)), (writes, writes), command)
            self.assertEqual(b"is not a file" in done.stderr, not writes, command)
            self.assertEqual(list(folder.iterdir()), [], command)
