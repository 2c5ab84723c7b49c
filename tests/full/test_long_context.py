"""Granite far into its context."""

import itertools

import harness

DAYS = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday"]
TOWNS = ["Alder", "Birch", "Cedar", "Dunmore", "Elmwood", "Fairview", "Glenrock"]
GOODS = ["apples", "barley", "candles", "linen", "honey", "rope", "salt", "timber", "wool"]
SECRET = "48213"


def ledger(lines):
    entries = zip(*map(itertools.cycle, (DAYS, TOWNS, GOODS)), strict=True)
    line = "On {} a cart from {} brought {}.\n"
    return "".join(line.format(*entry) for entry in itertools.islice(entries, lines))


@harness.on_backends("gpu" if harness.has_gpu() else "cpu")
class Recall(harness.TestCase):
    def test_a_fact_from_8000_tokens_back(self):
        model, filler = ["-m", harness.GRANITE_Q8_0], ledger(600)
        self.assertGreaterEqual(len(self.json("tokenize", *model, "-p", filler)["tokens"]), 8000)
        fact = f"The code of the warehouse door is {SECRET}.\n"
        prompt = f"{ledger(10)}{fact}{filler}\nWhat is the code of the warehouse door?"
        asking = ["--chat", "-p", prompt, "-n", 32, "--temp", 0, "--no-warm"]
        self.assertIn(SECRET, self.json(*model, *asking, timeout=None)["text"])
