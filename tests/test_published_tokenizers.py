"""What published files say about their tokens is honoured as llama.cpp honours it."""

import harness


class Suppression(harness.TestCase):
    def reply(self, suppressed, *flags):
        keys = {"tokenizer.ggml.suppress_tokens": suppressed} if suppressed else {}
        model = self.altered("gemma4", lambda weights: weights.metadata.update(keys))
        return self.json("-m", model, "--tokens", "5,6,7", "-n", 8, "--ignore-eos", *flags)[
            "tokens"
        ]

    def test_a_suppressed_token_is_never_picked(self):
        for flags in ([], ["--temp", 1, "--seed", 1]):
            usual = self.reply([], *flags)
            self.assertFalse(set(self.reply([*usual, 10**6], *flags)) & set(usual))
