"""The manual's examples run."""

import re
import runpy
import shlex
from pathlib import Path

import pytest
from support.runs import meshfold

import meshfold as mf
from meshfold.explore.points import read_sweep


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", Path("docs", page).read_text(), re.DOTALL)


@pytest.mark.parametrize("page", ["dsl.md", "models.md"])
@pytest.mark.slow
def test_python_examples_pass_their_own_assertions(page, tmp_path, monkeypatch):
    if page == "models.md":
        pytest.importorskip("torch")
    (script := tmp_path / "guide.py").write_text("\n".join(blocks(page, "python")))
    monkeypatch.chdir(tmp_path)
    assert "assert" in script.read_text()
    runpy.run_path(str(script))


def test_the_sweep(tmp_path):
    (path := tmp_path / "sweep.toml").write_text(blocks("exploring.md", "toml")[0])
    assert read_sweep(path).count == 4


def test_a_new_mesh_takes_under_40_lines(tmp_path):
    (text,) = blocks("machines.md", "toml")
    (path := tmp_path / "mesh.toml").write_text(text)
    a = mf.Tensor((256, 256), "bf16")
    assert len(text.splitlines()) < 40
    assert mf.compile("matmul", a, a, target=path).plan.levels["core"].used == 16


@pytest.mark.parametrize("page", ["../README.md", "plans.md", "triton.md", "exploring.md", "meshes.md"])
@pytest.mark.slow
def test_commands(page, tmp_path):
    if page == "triton.md":
        pytest.importorskip("triton")
    for command in "".join(blocks(page, "sh")).replace("\\\n", "").splitlines():
        finished = meshfold(*shlex.split(re.sub(r" (plan\.|out$)", rf" {tmp_path}/\1", command))[1:])
        assert finished.returncode == 0, finished.stderr


def test_links_lead_somewhere():
    for page in [*Path().glob("*.md"), *Path("docs").rglob("*.md")]:
        for target, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            found = page.parent / (target or page.name)
            assert found.exists(), (page, target)
            titles = re.findall(r"^#+ (.*)", found.read_text(), re.MULTILINE) if heading else [""]
            assert heading in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles], (
                page,
                target,
            )
