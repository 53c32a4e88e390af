"""Runs the command line in this process, which has imported torch already."""

import json
import sys

import pytest

from gradplan._cli.main import main


@pytest.fixture
def gradplan(monkeypatch, capfd):
    """Returns the exit code and both streams."""

    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["gradplan", *map(str, arguments)])
        monkeypatch.setattr(sys, "path", list(sys.path))
        capfd.readouterr()
        with pytest.raises(SystemExit) as exit:
            main()
        return exit.value.code, *capfd.readouterr()

    return call


@pytest.fixture
def answer(gradplan):
    """The JSON of a command that must succeed."""

    def call(*arguments):
        code, output, errors = gradplan(*arguments, "--json")
        assert code == 0, errors
        return json.loads(output)

    return call
