"""Helpers that run the `stateshift` command, interactively or as a pipeline does."""

import io
import json
import os
import re
import subprocess
import sys
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import NamedTuple
from unittest import mock

import yaml

from stateshift.api.model import API_VERSION
from stateshift.cli import main
from tests.helpers.cdkd import MOVE
from tests.helpers.fault_injection import inject_crash, match_request
from tests.helpers.store import SECRET, StoreFixture


class CommandResult(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    @property
    def text(self):
        """Stdout and stderr, without escape sequences."""
        return re.sub(r"\r?\x1b\[[0-9;]*[mK]", "", self.out + self.err)


class _CapturedStream(io.TextIOWrapper):
    def __init__(self, is_terminal, content=b""):
        super().__init__(io.BytesIO(content), encoding="utf-8", newline="\n", write_through=True)
        self._is_terminal = is_terminal

    def isatty(self):
        return self._is_terminal

    def get_text(self):
        return self.buffer.getvalue().decode()


def run_cli(*arguments, stdin=b"", answer=None):
    """Run a command in this process. With `answer` (a string or a callable), simulate a terminal and answer prompts."""
    is_terminal = answer is not None
    out, err = _CapturedStream(is_terminal), _CapturedStream(is_terminal)
    with (
        redirect_stdout(out),
        redirect_stderr(err),
        mock.patch("sys.stdin", _CapturedStream(is_terminal, stdin)),
        mock.patch("click.termui.visible_prompt_func", side_effect=lambda _: answer() if callable(answer) else answer),
        mock.patch(
            "stateshift.storage.aws.AwsClientFactory.__init__", lambda aws: vars(aws).update(vars(StoreFixture.aws))
        ),
    ):
        code = main.run_command([str(argument) for argument in arguments])
    result = CommandResult(code, out.get_text(), err.get_text())
    assert SECRET not in result.text
    return result


@contextmanager
def start_cli(*arguments, **streams):
    """Start a command in a subprocess, for tests of signals and pipes."""
    command = [sys.executable, "-m", "stateshift", *map(str, arguments)]
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | streams
    with subprocess.Popen(command, text=True, env=os.environ, **streams) as process:
        try:
            yield process
        finally:
            process.kill()


def split_rows(text):
    """Split each line into words, so that a test can look for a table row."""
    return [line.split() for line in text.splitlines()]


def to_document(resource):
    body = resource.model_dump(mode="json", exclude_unset=True)
    return {"apiVersion": API_VERSION, "kind": resource.kind, **body}


def save_manifests(path, *resources):
    documents = [resource if isinstance(resource, dict) else to_document(resource) for resource in resources]
    path.write_text(yaml.safe_dump_all(documents))
    return path


def crash_during_move(store, request=MOVE):
    """Crash the worker of a cdkd move while `Db` is in both stacks."""
    with inject_crash(match_request("PUT", store.get_state_key("Data")), after=True):
        store.apply(request)
    assert store.read_ids("App")["Db"] == store.read_ids("Data")["Store"]
