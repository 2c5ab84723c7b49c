"""A repository that has only safetensors becomes a q8_0 GGUF."""

import json
from pathlib import Path

import numpy as np

import mock_hub
from checkpoints import Checkpoint
from mock_hub import REPOSITORY


class Safetensors(mock_hub.TestCase):
    def publish_checkpoint(self, **options):
        folder = Checkpoint("qwen3_moe").write(self.scratch / "source", **options)
        self.hub.files |= {path.name: path.read_bytes() for path in folder.iterdir()}
        return folder

    def test_it_is_converted_once_and_answers_as_quant_would(self):
        by_hand = self.scratch / "by-hand.gguf"
        self.pulsar("quant", "-i", self.publish_checkpoint(), "-o", by_hand)
        planned = self.json("plan", "-m", REPOSITORY)["quantizations"]
        self.assertFalse(self.folder.exists())
        path = Path(self.pulsar("pull", REPOSITORY).stdout.strip())
        self.assertEqual(
            [(it["name"], it["bytes"]) for it in planned], [("Q8_0", path.stat().st_size)]
        )
        np.testing.assert_array_equal(self.logits(REPOSITORY, [1, 2]), self.logits(by_hand, [1, 2]))
        self.hub.files["README.md"] += b" Now better."
        self.hub.sent()
        self.assertNotIn("converting", self.pulsar("pull", f"{REPOSITORY}:q8_0").stderr)
        self.assertEqual(self.hub.sent(), 0)
        states = [item["state"] for item in self.json("list")["models"]]
        self.assertEqual(states, ["ready", "safetensors"])

    def test_what_is_in_the_cache_is_converted_offline(self):
        self.publish_checkpoint(shards=3)
        path = Path(self.pulsar("pull", REPOSITORY).stdout.strip())
        data = path.read_bytes()
        path.unlink()
        self.pulsar("pull", REPOSITORY, env={"HF_HUB_OFFLINE": 1})
        self.assertEqual(path.read_bytes(), data)

    def convert_without_settings(self):
        """Returns the GGUF, the bytes that it should have, and the missing link with its target."""
        self.publish_checkpoint()
        path = Path(self.pulsar("pull", REPOSITORY).stdout.strip())
        data, link = path.read_bytes(), path.with_name("tokenizer_config.json")
        target = link.readlink()
        path.unlink()
        link.unlink()
        done = self.pulsar("pull", REPOSITORY, env={"HF_HUB_OFFLINE": 1})
        self.assertNotEqual(path.read_bytes(), data)
        self.assertIn("no tokenizer_config.json", done.stderr)
        return path, data, link, target

    def test_a_conversion_that_lacked_settings_is_redone_when_they_are_pulled(self):
        path, data, _, _ = self.convert_without_settings()
        self.pulsar("pull", REPOSITORY)
        self.assertEqual(path.read_bytes(), data)
        self.assertNotIn("converting", self.pulsar("pull", REPOSITORY).stderr)

    def test_it_is_redone_when_another_program_has_fetched_them(self):
        path, data, link, target = self.convert_without_settings()
        link.symlink_to(target)
        self.logits(REPOSITORY, [1], env={"HF_HUB_OFFLINE": 1})
        self.assertEqual(path.read_bytes(), data)

    def test_a_new_revision_does_not_take_it_over(self):
        _, data, link, target = self.convert_without_settings()
        link.symlink_to(target)
        self.hub.files["README.md"] += b" Now better."
        self.assertEqual(Path(self.pulsar("pull", REPOSITORY).stdout.strip()).read_bytes(), data)

    def test_it_is_kept_if_the_user_has_edited_it(self):
        path, _, link, target = self.convert_without_settings()
        edited = path.read_bytes()[:-1] + b"?"
        path.write_bytes(edited)
        link.symlink_to(target)
        self.pulsar("pull", REPOSITORY)
        self.assertEqual(path.read_bytes(), edited)

    def test_it_is_kept_if_only_dates_change_or_it_cannot_be_redone(self):
        path, _, link, target = self.convert_without_settings()
        before = path.stat().st_ino
        path.with_name("config.json").touch()
        self.assertNotIn("converting", self.pulsar("-m", REPOSITORY, "--tokens", 1).stderr)
        link.symlink_to(target)
        path.with_name("model.safetensors").write_bytes(b"")
        self.assertIn("newer settings", self.pulsar("-m", REPOSITORY, "--tokens", 1).stderr)
        self.assertEqual(path.stat().st_ino, before)

    def test_another_type_is_refused_before_its_weights_are_fetched(self):
        self.publish_checkpoint()
        self.assertIn("only safetensors", self.refusal("pull", f"{REPOSITORY}:Q4_K_M"))
        self.hub.files["config.json"] = json.dumps({"model_type": "bert"}).encode()
        self.assertIn('"bert" cannot be read', self.refusal("pull", REPOSITORY))
        self.assertEqual(list(self.folder.glob("snapshots/*/*.safetensors")), [])
