"""OpenAI's Node client and the Vercel AI SDK, on a reply that is slow enough for a heartbeat."""

import json
import subprocess

import harness
import serving

PACKAGES = harness.USER_CACHE / "node"
SCRIPT = ("<think>", "Need ", "data.", "</think>", "Grüße,", " world!", "<|silence|>")


@harness.for_each(["openai", "vercel"])
class NodeClients(serving.TestCase):
    def converse(self, client, server, min_tokens):
        # From stdin, since Node looks for packages beside a script's file.
        done = subprocess.run(
            ["node", "--input-type=module", "-", client, server.url, str(min_tokens)],
            input=(harness.TESTS / "full/node_clients.mjs").read_text(),
            cwd=PACKAGES,
            capture_output=True,
            text=True,
            timeout=harness.HANG_SECONDS,
        )
        self.assertEqual(done.returncode, 0, done.stderr)
        return json.loads(done.stdout)

    def check_two_turns_with_reasoning_and_a_pause(self, client):
        server = self.serve("--ctx", 1 << 18, "--temp", 0, script=SCRIPT, controls=[6])
        want = {"reasoning": "Need data.", "text": "Grüße, world!", "second": "Grüße, world!"}
        # The silence grows until a heartbeat falls within the open message.
        for min_tokens in (2048 << step for step in range(7)):
            result = self.converse(client, server, min_tokens)
            self.assertEqual(result["seen"], want)
            kinds = [event["type"] for event in serving.parse_events(result["stream"])]
            if "response.in_progress" in kinds[kinds.index("response.output_text.delta") :]:
                break
        else:
            self.fail("no heartbeat came")
        kinds = [item.get("type") for item in result["requests"][1]["input"][1:-1]]
        sent_back = ["reasoning", "message"] if client == "openai" else ["item_reference"] * 2
        self.assertEqual(kinds, sent_back)
