import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest
from support import gpu


@pytest.fixture(scope="session")
def interpreter():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), gpu.start_interpreting) as pool:
        yield lambda function, *arguments: pool.submit(function, *arguments).result(timeout=300)


@pytest.fixture
def interpret(interpreter, tmp_path):
    def run(compiled, arguments, top=None):
        compiled.emit("triton", tmp_path / "emitted", top)
        return interpreter(gpu.interpret, tmp_path / "emitted", arguments)

    return run


@pytest.fixture(autouse=True)
def private_triton_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton"))
