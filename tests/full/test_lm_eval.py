"""lm-evaluation-harness's `local-completions` against a server running Granite."""

import json
import math
import subprocess
import sys

import harness
import serving

PACKAGES = harness.USER_CACHE / f"lm-eval-{sys.implementation.cache_tag}"
CITIES = ["Paris", "Rome", "Tokyo"]
DOCUMENTS = [
    {"text": f"The capital of {country} is", "label": label, "city": CITIES[label]}
    for label, country in enumerate(["France", "Italy", "Japan"])
]
TASKS = {
    "choice": {
        "output_type": "multiple_choice",
        "doc_to_text": "text",
        "doc_to_choice": CITIES,
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc"}],
    },
    "rolling": {
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "{{text}} {{city}}, which is a large and very old city.",
        "metric_list": [{"metric": "bits_per_byte"}],
    },
    "generation": {
        "output_type": "generate_until",
        "doc_to_text": "The capital of Spain is Madrid.\n{{text}}",
        "doc_to_target": " {{city}}",
        "generation_kwargs": {"until": [".", ","], "max_gen_toks": 6, "do_sample": False},
        "metric_list": [{"metric": "exact_match"}],
    },
}


class Harness(harness.TestCase):
    def test_multiple_choice_perplexity_and_generation_in_batches(self):
        data, tasks = self.scratch / "data.jsonl", self.scratch / "tasks"
        data.write_text("".join(json.dumps(document) + "\n" for document in DOCUMENTS))
        source = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(data)}}}
        tasks.mkdir()
        for name, task in TASKS.items():
            whole = {"task": name, "test_split": "test"} | source | task
            (tasks / f"{name}.yaml").write_text(json.dumps(whole))
        server = serving.Server(self, harness.GRANITE_Q8_0, "--ctx", 2048, "--no-warm")
        command = [
            *(sys.executable, "-m", "lm_eval", "--model", "local-completions", "--batch_size", "4"),
            *("--model_args", f"model=granite,base_url={server.url}/v1/completions"),
            *("--include_path", tasks, "--tasks", ",".join(TASKS), "--output_path", self.scratch),
        ]
        variables = {"PYTHONPATH": PACKAGES, "HF_HOME": self.scratch / "hub", "HF_HUB_OFFLINE": 1}
        done = subprocess.run(
            command, env=self.environment(variables), capture_output=True, text=True
        )
        self.assertEqual(done.returncode, 0, done.stderr[-3000:])
        results = json.loads(next(self.scratch.glob("*/results_*.json")).read_text())["results"]
        self.assertEqual(results["choice"]["acc,none"], 1)
        self.assertEqual(results["generation"]["exact_match,none"], 1)

        texts = [f"{d['text']} {d['city']}, which is a large and very old city." for d in DOCUMENTS]
        info, nats = server.json("/tokenizer_info"), 0
        for text in texts:
            prompt = (info["bos_token"] or info["eos_token"]) + text
            body = {"prompt": prompt, "echo": True, "logprobs": 0, "max_tokens": 0}
            reply = server.json("/v1/completions", body)
            nats -= sum(reply["choices"][0]["logprobs"]["token_logprobs"][1:])
        bits_per_byte = nats / math.log(2) / len("".join(texts))
        self.assertLess(bits_per_byte, 2)
        self.assertAlmostEqual(results["rolling"]["bits_per_byte,none"], bits_per_byte, places=2)
