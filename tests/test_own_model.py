"""`make check MODEL=FILE`: decoding gives the same bits as prefill on the user's own model."""

import os
from pathlib import Path

import harness


@harness.on_backends("gpu" if harness.has_gpu() else "cpu")
class OwnModel(harness.TestCase):
    def test_decoding_matches_prefill_bit_for_bit(self):
        model = Path(os.environ.get("PULSAR_TEST_MODEL") or self.model("split"))
        check = ["--tokens", harness.token_list(range(10, 18)), "--decode-consistency", 16]
        env = {"PULSAR_BATCH": 1, "PULSAR_NO_WARM": 1}
        result = self.json("-m", model, *check, env=env, timeout=None)
        self.assertEqual(result["max_logit_difference"], 0)
