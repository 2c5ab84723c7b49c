"""The manual and `--help` name the same commands, flags and variables."""

import os
import re
import subprocess

import harness

DOCS = harness.ROOT / "docs"
FLAG, VARIABLE = r"(?<![\w-])--[a-z][\w-]*", r"PULSAR_[A-Z_]+"


def settings_in(help):
    rows = re.findall(rf"^  (?:-\w,|   ) ({FLAG})", help, re.M)
    return {*rows, *re.findall(rf"\[({VARIABLE})\]", help)}


def names_in(text):
    return set(re.findall(f"{FLAG}|{VARIABLE}", text))


class Help(harness.TestCase):
    def setUp(self):
        self.main = self.pulsar("--help").stdout
        commands = re.findall(r"^  ([a-z]+) +\S", self.main, re.M)
        self.helps = {name: self.pulsar(name, "--help").stdout for name in commands}
        self.page = (DOCS / "cli.md").read_text()

    def test_the_page_has_every_command_and_every_setting_of_the_engine(self):
        self.assertEqual([name for name in self.helps if f"`pulsar {name}" not in self.page], [])
        helps = self.main + self.helps["bench"] + self.helps["plan"]
        self.assertEqual(settings_in(helps) - names_in(self.page), set())

    def test_the_manual_has_every_other_setting(self):
        manual = "".join(page.read_text() for page in DOCS.glob("*.md"))
        self.assertEqual(settings_in("".join(self.helps.values())) - names_in(manual), set())

    def test_the_page_has_no_setting_that_is_gone(self):
        known = settings_in(self.main + "".join(self.helps.values()))
        self.assertEqual(names_in(self.page) - known, set())

    def test_no_command_declares_a_flag_twice(self):
        for help in [self.main, *self.helps.values()]:
            rows = re.findall(rf"^  (?:(-\w),|   ) ({FLAG})", help, re.M)
            flags = [flag for row in rows for flag in row if flag]
            self.assertEqual(sorted(flags), sorted(set(flags)))

    def test_the_version_is_the_crates(self):
        manifest = (harness.ROOT / "Cargo.toml").read_text()
        version = re.search(r'^version = "(.*)"', manifest, re.M)[1]
        self.assertEqual(self.pulsar("--version").stdout, f"pulsar {version}\n")

    def test_an_alias_is_its_command(self):
        helps = {"cli": self.main, "serve": self.helps["serve"], "quant": self.helps["quant"]}
        for alias, help in helps.items():
            link = self.scratch / f"pulsar-{alias}"
            os.symlink(harness.BINARY, link)
            self.assertEqual(subprocess.check_output([link, "--help"], text=True), help)
