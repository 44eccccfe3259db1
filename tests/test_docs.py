"""The manual's examples run."""

import re
import runpy
import shlex
from pathlib import Path

import pytest
from support.runs import meshfold

import meshfold as mf


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", Path("docs", page).read_text(), re.DOTALL)


def test_the_dsl_guide(tmp_path):
    (script := tmp_path / "guide.py").write_text("\n".join(blocks("dsl.md", "python")))
    assert runpy.run_path(script)["y"].shape == (100, 50)


def test_a_new_mesh_takes_under_40_lines(tmp_path):
    (text,) = blocks("machines.md", "toml")
    (path := tmp_path / "mesh.toml").write_text(text)
    a = mf.Tensor((256, 256), "bf16")
    assert len(text.splitlines()) < 40
    assert mf.compile("matmul", a, a, target=path).plan.levels["core"].used == 16


@pytest.mark.parametrize("page", ["plans.md", "triton.md"])
def test_commands(page):
    if page == "triton.md":
        pytest.importorskip("triton")
    for command in blocks(page, "sh"):
        finished = meshfold(*shlex.split(command)[1:])
        assert finished.returncode == 0, finished.stderr
