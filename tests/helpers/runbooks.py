"""Runs the commands in `docs/runbooks.md` as written, answering yes to each prompt."""

import re
import shlex
from pathlib import Path

from testenv.servers import ROOT
from tests.helpers.command import CommandResult, run_cli

_SECTIONS = dict(re.findall(r"^## (.+?)\n(.*?)(?=^## |\Z)", (ROOT / "docs/runbooks.md").read_text(), re.M | re.S))


class Runbook:
    """One section of the runbooks. It writes its files to the working directory."""

    def __init__(self, heading, kubectl):
        self._blocks = re.findall(r"^```(sh|yaml)\n(.*?)^```", _SECTIONS[heading], re.M | re.S)
        self._kubectl = kubectl

    @property
    def is_finished(self):
        return not self._blocks

    def run_next_step(self, **placeholders):
        """Save the next manifest, if any, and run the next block of commands. Return each command's result."""
        language, text = self._blocks.pop(0)
        for placeholder, value in placeholders.items():
            text = text.replace(placeholder, value)
        if language == "yaml":
            Path("rollback.yaml").write_text(text)
            return self.run_next_step()
        return [self._run_command(line) for line in text.splitlines()]

    def _run_command(self, line):
        line = re.sub(r"\$\((.*)\)", lambda match: self._run_command(match[1]).out.strip(), line)
        command, _, file = line.partition(" > ")
        program, *arguments = shlex.split(command)
        if program == "stateshift":
            return run_cli(*arguments, answer="y")
        assert program == "kubectl"
        process = self._kubectl(*arguments)
        if file:
            Path(file).write_text(process.stdout)
        return CommandResult(process.returncode, process.stdout, process.stderr)


def list_exit_codes(results):
    return [result.code for result in results]
