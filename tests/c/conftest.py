import subprocess

import pytest

STRICT = "-Werror -g "
BUILDS = {
    "quick": {"CFLAGS": STRICT + "-O0"},
    "optimised": {"CFLAGS": STRICT + "-O2"},
    "threads": {"CFLAGS": STRICT + "-O1 -fsanitize=thread"},
    "addresses": {"CFLAGS": STRICT + "-O0 -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all"},
    "risc-v": {"CFLAGS": STRICT + "-O2", "CC": "riscv64-linux-gnu-gcc", "LDFLAGS": "-static"},
}


class Folder:
    """Emitted C, built by its own Makefile."""

    def __init__(self, path):
        self.path, self.command = path, []

    def build(self, compiled, how="addresses", top=1, **variables):
        compiled.emit("c", self.path, top)
        return self.make(how, **variables)

    def make(self, how, **variables):
        settings = [f"{name}={value}" for name, value in (BUILDS[how] | variables).items()]
        made = subprocess.run(["make", "-sB", *settings], cwd=self.path, capture_output=True, text=True, check=False)
        assert (made.returncode, made.stderr) == (0, "")
        self.command = ["qemu-riscv64"] * (how == "risc-v") + [self.path / "run"]
        return self

    def attempt(self, *arrays):
        given = b"".join(array.tobytes() for array in arrays)
        return subprocess.run(self.command, input=given, capture_output=True, timeout=100, check=False)

    def run(self, *arrays):
        finished = self.attempt(*arrays)
        assert (finished.returncode, finished.stderr.decode()) == (0, "")
        return finished.stdout


@pytest.fixture
def folder(tmp_path):
    return Folder(tmp_path / "emitted")
