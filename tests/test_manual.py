"""The benchmarks' figures find their places in the manual, and the README repeats them truly."""

import re
from pathlib import Path

import manual

PAGE = "Before.\n\n<!-- bench: a.py -->\nold\n<!-- end -->\n\n<!-- bench alone: a.py b -->\n<!-- end -->\nAfter.\n"


def test_a_command_fills_only_its_own_part(tmp_path):
    (page := tmp_path / "page.md").write_text(PAGE)
    first, second = manual.parts_in(tmp_path)
    manual.write(first, "| \\1 |\n")
    assert page.read_text() == PAGE.replace("old\n", "\n| \\1 |\n\n")
    assert (first.runs_alone, second.runs_alone, second.command) == (False, True, "a.py b")


def test_each_command_exists_and_stands_once():
    commands = [part.command for part in manual.parts_in(Path("docs"))]
    assert len(commands) == len(set(commands)) > 20
    assert all(Path("benchmarks", command.split()[0]).is_file() for command in commands)


def numbers_in(text):
    return set(re.findall(r"\d[\d,]*\.?\d*%?(?<![.,])", text))


def test_each_row_of_the_readmes_figures_is_one_of_the_manuals():
    figures = Path("README.md").read_text().partition("## Figures")[2].partition("\n## ")[0]
    rows = [numbers_in(line.split("|", 3)[3]) for line in figures.splitlines() if line.startswith("| ")][1:]
    pages = (Path("docs", name).read_text() for name in ("performance.md", "meshes.md"))
    known = [numbers_in(line) for page in pages for line in page.splitlines()]
    assert rows and [row for row in rows if not any(row <= line for line in known)] == []
