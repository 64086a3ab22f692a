import json

import pytest

from tests.support.files import write
from tests.support.named import NAMED
from tsmix._src.cli import main as cli

KEYS = {"n", "accuracy", "nll", "brier", "kl", "ece"}
KEYS |= {"adaptive_ce", "average_ce", "maximum_ce", "smooth_ce"}


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "named.csv", NAMED)

    def call(*arguments, code=0):
        assert cli.main(list(map(str, arguments))) == code, capsys.readouterr().err
        out, err = capsys.readouterr()
        if code:
            assert out == "" and len(err.splitlines()) == 1
            return err
        if "--json" not in arguments:
            assert all(len(x) <= 100 or x.startswith("  tsmix ") for x in out.splitlines())
            return " ".join(out.split())
        result = json.loads(out, parse_constant=pytest.fail)
        assert result.keys() >= KEYS
        return result

    return call
