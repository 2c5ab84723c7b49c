"""`pulsar plan` before a download, and for another machine."""

import mock_hub
from mock_hub import REPOSITORY

DESKTOP = ["--vram", 16, "--ram", 32, "--disk", 3]
HEADER_BYTES = 16 << 20


class PlanAhead(mock_hub.TestCase):
    def sparse(self, shape, *changes):
        path = self.scratch / "m.gguf"
        self.pulsar("synth", shape, "--sparse", "-o", path, *changes)
        return path

    def plan(self, model, *changes):
        return self.json("plan", "-m", model, *DESKTOP, *changes)

    def test_a_repository_has_a_row_for_each_quantization_as_its_file_would(self):
        wanted = {}
        for kind in ("q2_K", "q4_K", "q8_0"):
            path = self.sparse("a3b", "--map", f"_exps.={kind}")
            with open(path, "rb") as file:
                self.hub.files[f"m-{kind}.gguf"] = file.read(HEADER_BYTES)
            self.hub.claims[f"m-{kind}.gguf"] = {"size": path.stat().st_size}
            wanted[kind.upper()] = (path.stat().st_size, self.plan(path, "--ram", 8, "--vram", 8))
        self.hub.files["m-IQ9.gguf"] = b"<html>"
        plan = self.plan(REPOSITORY, "--ram", 8, "--vram", 8)
        rows = {row["name"]: row for row in plan["quantizations"]}
        self.assertIn("GGUF", rows.pop("IQ9")["error"])
        self.assertEqual(list(rows), list(wanted))
        for name, (size, alone) in wanted.items():
            self.assertEqual(rows[name]["bytes"], size)
            self.assertAlmostEqual(sum(rows[name]["weight_bytes"].values()), size, delta=size / 20)
            for key in ("streams", "decode_tokens_per_s", "prefill_tokens_per_s"):
                self.assertEqual(rows[name][key], alone[key], key)
        self.assertLess(self.hub.sent(), 3 * HEADER_BYTES)
        self.assertFalse(self.folder.exists())
        good = [name for name, row in rows.items() if row["decode_tokens_per_s"] >= 10]
        self.assertEqual((plan["choice"], "Q8_0" in good), (good[-1], False))

    def test_the_table_covers_every_shard(self):
        shards = self.publish("Q8_0/m-Q8_0", self.model("split"))
        text = self.pulsar("plan", REPOSITORY).stdout
        self.assertRegex(text, r"\nQ8_0 +[\d.]+ [KM]iB +[\d.]+ +\d+  RAM ")
        read = {request.path[1:] for request in self.hub.requests if request.host == "cdn"}
        self.assertEqual(read, set(shards))

    def test_more_of_each_part_is_faster_and_the_named_upgrade_gains_most(self):
        model = self.sparse("hy3", "--layers", 80)
        now = self.plan(model)
        doubled = {"vram": 32, "ram": 64, "disk": 6}
        plans = {part: self.plan(model, f"--{part}", to) for part, to in doubled.items()}
        gains = {
            p: it["decode_tokens_per_s"] / now["decode_tokens_per_s"] for p, it in plans.items()
        }
        self.assertGreater(min(gains.values()), 1)
        self.assertEqual(now["upgrade"]["part"], max(gains, key=gains.get))
        self.assertAlmostEqual(now["upgrade"]["speedup"], max(gains.values()), delta=0.02)
        self.assertEqual(self.plan(model, "--ram", 512)["upgrade"]["part"], "vram")
        self.assertIsNone(self.plan(model, "--vram", 512)["upgrade"])
        self.assertEqual(
            (now["backend"], self.plan(model, "--vram", 0)["backend"]), ("cuda", "cpu")
        )

    def test_another_machine_states_its_rates_and_refuses_nonsense(self):
        model = self.model("qwen3moe")
        text = self.pulsar("plan", model, *DESKTOP, "--disk", "550MB/s").stdout
        self.assertRegex(text, r"16.0 GiB of VRAM at \d+ GB/s.*32.0 GiB of RAM.*drive of 0.55 GB/s")
        for rate in (0, -1, "nan", 3500, "fast"):
            self.assertIn("GB/s", self.refusal("plan", model, "--disk", rate, status=2))
        self.assertIn("not enough RAM", self.refusal("plan", model, "--ram", 0))
