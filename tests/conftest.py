import os
import sys
from pathlib import Path

import pytest

from meshfold.cli import main

sys.path.append(str(Path(__file__).parent.parent / "benchmarks"))

# Workers of pytest-xdist would otherwise fight over the cores.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


@pytest.fixture(autouse=True)
def private_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("MESHFOLD_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def inference():
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture
def call(monkeypatch, capsys):
    """Runs the command in this process. Gives its status, its output and its complaints."""

    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["meshfold", *map(str, arguments)])
        with pytest.raises(SystemExit) as stopped:
            main()
        return stopped.value.code, *capsys.readouterr()

    return call
