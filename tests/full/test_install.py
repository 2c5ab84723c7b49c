"""`make install` leaves a binary that works outside the checkout, under each of its names."""

import subprocess

import harness


class Install(harness.TestCase):
    def test_into_a_prefix_that_no_shell_has_expanded(self):
        make = ["make", "-s", "-o", "build", "-C", harness.ROOT, "install", "PREFIX=~/my tools"]
        home = self.environment({"HOME": self.scratch})
        subprocess.run([*make, f"BINARY={harness.BINARY}"], env=home, check=True)

        def output(name, *arguments):
            command = [self.scratch / "my tools/bin" / name, *arguments]
            return subprocess.check_output(command, env=home, cwd=self.scratch, text=True)

        run = ["-m", harness.GRANITE_Q8_0, "-p", "The capital of France is", "--no-warm"]
        self.assertIn("Paris", output("pulsar-cli", *run))
        self.assertIn("--port", output("pulsar-serve", "--help"))
        self.assertIn("--fetch-cmd", output("pulsar-quant", "--help"))
