"""On a terminal, the chat edits lines and loses nothing, and no text drives the terminal."""

import fcntl
import os
import pty
import re
import select
import signal
import struct
import subprocess
import termios
import unicodedata

import harness
from serving import scripted_model, wait_for

LEFT, RIGHT, UP, DOWN = "\x1b[D", "\x1b[C", "\x1b[A", "\x1b[B"
HOME, END, DELETE = "\x1b[H", "\x1b[F", "\x1b[3~"
PASTE_ON, PASTE_OFF = b"\x1b[?2004h", b"\x1b[?2004l"
TITLE = "\x1b]0;title\x07"


def paste(text):
    return f"\x1b[200~{text}\x1b[201~"


def ctrl(letter):
    return chr(ord(letter) ^ 0x40)


class Screen:
    """As much of a terminal as the editor uses. A row is a list of cells."""

    def __init__(self, columns):
        self.columns, self.rows, self.row, self.column = columns, [[]], 0, 0

    def feed(self, text):
        for number, command, char in re.findall(r"\x1b\[([?\d]*)(\w)|(.)", text, re.DOTALL):
            if command == "A":
                self.row -= int(number)
            elif command == "C":
                self.column += int(number)
            elif command == "J":
                self.rows[self.row :] = [self.rows[self.row][: self.column]]
            elif char == "\r":
                self.column = 0
            elif char == "\n":
                self.down()
            elif char and unicodedata.combining(char):
                self.rows[self.row][self.column - 1] += char
            elif char:
                cells = [char, ""] if unicodedata.east_asian_width(char) == "W" else [char]
                if self.column + len(cells) > self.columns:
                    self.down()
                    self.column = 0
                self.rows[self.row][self.column : self.column + len(cells)] = cells
                self.column += len(cells)

    def down(self):
        self.row += 1
        self.rows += [[] for _ in range(self.row + 1 - len(self.rows))]

    def narrow(self, columns):
        """Wraps the rows again, as most terminals do."""
        parts = [
            [row[at : at + columns] for at in range(0, len(row) or 1, columns)] for row in self.rows
        ]
        self.row = sum(map(len, parts[: self.row])) + self.column // columns
        self.columns, self.column = columns, self.column % columns
        self.rows = [part for row in parts for part in row]

    def lines(self):
        return ["".join(row) for row in self.rows]


class Terminal:
    """A command on a pseudo-terminal that controls it."""

    def __init__(self, test, *command, size=(80, 24), **streams):
        self.keyboard, self.line = pty.openpty()
        test.addCleanup(os.close, self.keyboard)
        test.addCleanup(os.close, self.line)
        os.set_blocking(self.keyboard, False)
        self.resize(*size)
        self.found, self.output, self.shown = self.mode(), b"", 0
        self.screen = Screen(size[0])
        self.process = subprocess.Popen(
            list(map(str, command)),
            env=test.environment({"TERM": "xterm", "PS1": "$ "}),
            cwd=test.scratch,
            start_new_session=True,
            preexec_fn=self.take_control,
            **dict.fromkeys(["stdin", "stdout", "stderr"], self.line) | streams,
        )
        test.addCleanup(self.process.wait)
        test.addCleanup(self.process.kill)

    @staticmethod
    def take_control():
        fcntl.ioctl(0, termios.TIOCSCTTY, 0)
        # A test run in the background inherits these as ignored.
        for number in signal.SIGINT, signal.SIGQUIT, signal.SIGHUP, signal.SIGTSTP:
            signal.signal(number, signal.SIG_DFL)

    def mode(self):
        return termios.tcgetattr(self.line)

    def resize(self, columns, rows):
        fcntl.ioctl(self.keyboard, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))

    def read(self):
        while select.select([self.keyboard], [], [], 0)[0]:
            self.output += os.read(self.keyboard, 65536)
        return self.output

    def type(self, text):
        data = text.encode()
        while data:
            if select.select([], [self.keyboard], [], 0.02)[1]:
                data = data[os.write(self.keyboard, data) :]
            self.read()

    def expect(self, text, count=1):
        wait_for(lambda: self.read().count(text) >= count)

    def expect_rows(self, rows, cursor):
        """Waits until the screen ends with these rows, with the cursor at a row and column of them."""

        def matches():
            self.screen.feed(self.read()[self.shown :].decode())
            self.shown = len(self.output)
            lines = self.screen.lines()
            place = (self.screen.row - len(lines) + len(rows), self.screen.column)
            return lines[-len(rows) :] == rows and place == cursor

        try:
            wait_for(matches)
        except AssertionError:
            raise AssertionError(self.screen.lines()) from None

    def end(self):
        wait_for(lambda: self.read() is not None and self.process.poll() is not None)
        self.read()
        return self.process.returncode


class TerminalTest(harness.TestCase):
    def command(self, *arguments, script=("ok",)):
        model = scripted_model(self.scratch / "scripted.gguf", list(script))
        return [harness.BINARY, "-m", model, "--threads", 1, "--temp", 0, *arguments]

    def chat(self, *arguments, **options):
        terminal = Terminal(self, *self.command("--chat", *arguments), **options)
        terminal.expect(b"> ")
        return terminal


class Editing(TerminalTest):
    def assert_sends(self, *pairs):
        """Each pair is keys, and the message that Enter must then send."""
        # The template knows the messages, and fails on any other.
        template = self.scratch / "template.jinja"
        wanted = [message for _, message in pairs]
        literal = str(wanted).replace("\\x1b", "\x1b")
        template.write_text(
            f"{{% set said = messages[-1].content %}}{{% set wanted = {literal} %}}"
            "{{ 'x' if said in ['Hello', wanted[(messages | length) // 2]] "
            "else raise_exception('got ' ~ said | tojson) }}"
        )
        terminal = self.chat("--template-file", template)
        for count, (keys, _) in enumerate(pairs, 1):
            terminal.type(keys + "\r")
            wait_for(
                lambda n=count: terminal.read().count(b"ok\r\n") == n or b"error" in terminal.output
            )
            self.assertNotIn(b"error", terminal.output, terminal.output[-300:])
        terminal.type(ctrl("D"))
        self.assertEqual(terminal.end(), 0)
        self.assertEqual(terminal.output.count(b"ok\r\n"), len(pairs))

    def test_a_paste_is_one_message_whatever_its_length_and_content(self):
        code = '"""\nA docstring.\n"""\n\tmake \\\n/exit\n\\'
        self.assert_sends(
            (paste("word," * 4000), "word," * 4000),
            (paste("one\rtwo\r\nthree\r") + "four", "one\ntwo\nthree\nfour"),
            (paste(code), code),
            ("not\rmarked", "not\nmarked"),
        )

    def test_keys_move_and_erase(self):
        self.assert_sends(
            (f"wrld{LEFT * 3}o", "world"),
            (f"bc{HOME}a{END}d{ctrl('A')}{DELETE}{RIGHT}{ctrl('D')}{ctrl('E')}e", "bde"),
            ("one three\x1b[1;5Dtwo \x1bb\x1bb\x1bf,", "one, two three"),
            (f"a b/c d{ctrl('W') * 2}{ctrl('A')}{ctrl('Y')}", "b/c da "),
            (f"gone{ctrl('U')}kept too{ctrl('B') * 4}{ctrl('K')}", "kept"),
            (f"teh{ctrl('T')}\x1b[15~\x1bOP", "the"),
            (f"世e\u0301界{LEFT}\x7f", "世界"),
        )

    def test_a_message_can_have_several_lines(self):
        self.assert_sends(
            ("a\\\rb", "a\nb"), ('"""\rc\r\rd\r"""', "c\n\nd"), (f"ef\x1b\rg{UP}!", "e!f\ng")
        )

    def test_a_fence_that_is_indented_further_is_text(self):
        self.assert_sends(('"""\rc\r  """\rd\r"""', 'c\n  """\nd'))

    def test_up_and_down_go_through_the_messages_and_keep_the_draft(self):
        self.assert_sends(
            (paste("one\rline"), "one\nline"),
            ("two", "two"),
            (f"{UP * 2}!", "one\nline!"),
            (f"draft{UP * 3}{DOWN * 3}", "draft"),
            (UP * 3, "two"),
        )

    def test_ctrl_c_clears_the_draft_and_up_brings_it_back(self):
        terminal = self.chat()
        terminal.type("draft")
        terminal.expect_rows(["> draft"], (0, 7))
        terminal.type(ctrl("C"))
        terminal.expect_rows(["(/exit or Ctrl-D leaves)", "> "], (1, 2))
        terminal.type(UP)
        terminal.expect_rows(["> draft"], (0, 7))

    def test_what_is_pasted_during_a_reply_waits_for_the_prompt(self):
        endless = '{"type": "string", "minLength": 1000000}'
        terminal = self.chat("--json-schema", endless, stdout=subprocess.DEVNULL, size=(80, 200))
        terminal.type("go\r")
        terminal.expect(b"> go\r")
        terminal.type(paste("word," * 1000 + "\rlast"))
        wait_for(lambda: not any(fcntl.ioctl(terminal.line, termios.FIONREAD, bytes(4))))
        self.assertNotIn(b"word", terminal.read())
        terminal.process.send_signal(signal.SIGINT)
        terminal.expect_rows([". last"], (0, 6))
        self.assertEqual("".join(line[2:] for line in terminal.screen.lines()).count("word,"), 1000)

    def test_rows_wrap_by_cells_and_follow_the_window(self):
        terminal = self.chat(size=(30, 24))
        greeting = "Type a message, or /help."
        terminal.type(f"e\u0301{'世' * 14}abc{LEFT * 2}")
        terminal.expect_rows([greeting, f"> e\u0301{'世' * 13}", "  世abc"], (2, 5))
        terminal.screen.narrow(25)
        terminal.resize(25, 24)
        terminal.expect_rows([greeting, f"> e\u0301{'世' * 10}", "  世世世世abc"], (2, 11))
        terminal.screen.columns = 60
        terminal.resize(60, 24)
        terminal.expect_rows([greeting, f"> e\u0301{'世' * 14}abc"], (1, 32))

    def test_a_draft_taller_than_the_window_scrolls(self):
        terminal = self.chat(size=(30, 3))
        terminal.type(paste("\r".join("12345")))
        terminal.expect_rows(["Type a message, or /help.", ". 3", ". 4", ". 5"], (3, 3))
        terminal.type(UP * 4)
        terminal.expect_rows(["Type a message, or /help.", "> 1", ". 2", ". 3"], (1, 3))


class Restoring(TerminalTest):
    def assert_restored(self, terminal):
        self.assertEqual(terminal.mode(), terminal.found)
        self.assertGreater(terminal.read().rfind(PASTE_OFF), terminal.output.rfind(PASTE_ON))

    def test_every_way_out_restores_the_terminal(self):
        signals = [signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGABRT]
        for way in ["/exit\r", ctrl("D"), *signals]:
            with self.subTest(way):
                terminal = self.chat()
                self.assertNotEqual(terminal.mode(), terminal.found)
                (terminal.process.send_signal if way in signals else terminal.type)(way)
                self.assertEqual(terminal.end(), -way if way in signals else 0)
                self.assert_restored(terminal)

    def test_an_error_restores_the_terminal(self):
        with open("/dev/full", "w") as full:
            terminal = self.chat(stdout=full)
        terminal.type("Hi\r")
        self.assertEqual(terminal.end(), 1)
        self.assert_restored(terminal)

    def test_ctrl_z_hands_the_terminal_back_and_fg_brings_the_draft(self):
        terminal = Terminal(self, "sh", "-i")
        terminal.type(" ".join(map(str, self.command("--chat"))) + "\r")
        terminal.expect(b"> ")
        terminal.type("draft")
        terminal.expect(b"> draft")
        terminal.type(ctrl("Z"))
        terminal.expect(b"Stopped")
        self.assert_restored(terminal)
        terminal.type("fg\r")
        terminal.expect(PASTE_ON, 2)
        terminal.type(f"{HOME}my \r")
        terminal.expect(b"> my draft\r\r\nok")
        terminal.type("/exit\r")
        terminal.expect(PASTE_OFF, 2)


class Harmless(TerminalTest):
    def assert_spelled_out(self, *command, status=0):
        terminal = Terminal(self, *command)
        self.assertEqual(terminal.end(), status, terminal.output)
        self.assertRegex(terminal.output, rb"\\u(001b|\{1b\})\]0;title")
        self.assertNotRegex(terminal.output, rb"\x1b\]|\x07|\xc2\x9b")

    def test_a_reply_is_spelled_out_on_a_terminal_and_exact_in_a_pipe(self):
        answer = f"{TITLE}\x9b2J"
        for mode, script in [
            (["--chat"], ["<think>", f"{TITLE}?", "</think>", answer]),
            (["--chat", "--json"], [answer]),
            ([], [answer]),
        ]:
            command = self.command("-p", "Hi", *mode, script=script)
            self.assert_spelled_out(*command)
        self.assertEqual(self.pulsar(*command[1:]).stdout, answer + "\n")

    def test_a_files_strings_and_its_name_are_spelled_out(self):
        changed = dict.fromkeys(["general.name", "general.architecture"], TITLE)
        model = self.altered("qwen3moe", lambda weights: weights.metadata.update(changed))
        self.assert_spelled_out(harness.BINARY, "plan", "-m", model, status=1)
        model = model.rename(model.with_name(f"{TITLE}.gguf"))
        self.assert_spelled_out(harness.BINARY, "inspect", model)
        self.assertIn(TITLE, self.pulsar("inspect", model).stdout)
