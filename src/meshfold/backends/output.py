"""Writes a back end's files to a folder, without ever overwriting a file that meshfold did not write."""

import hashlib
import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from meshfold.errors import Error
from meshfold.support.files import write_together

MANIFEST = ".meshfold-files.json"


def write_files(folder: Path, files: Mapping[str, str | bytes]) -> list[Path]:
    """`files` maps relative paths to their contents. Nothing is written unless everything can be."""
    ours = _read_manifest(folder)
    digests = {name: _digest(content) for name, content in files.items()}
    old_or_new = {name: f"{ours.get(name, '')} {digest}".strip() for name, digest in digests.items()}
    for name in files:
        path = folder / name
        if path.exists() and (not path.is_file() or _digest(path.read_bytes()) not in old_or_new[name].split()):
            raise Error(f"{path} was not written by meshfold, or has been edited. Move it, or choose another folder.")

    def manifest(owned: dict[str, str]) -> tuple[Path, str]:
        return folder / MANIFEST, json.dumps(ours | owned, indent=2, sort_keys=True)

    contents = [(folder / name, content) for name, content in files.items()]
    # Should this be killed among the renames, the first manifest owns both the old files and the new.
    write_together([manifest(old_or_new), *contents, manifest(digests)])
    for name in files:
        _forget_bytecode(folder / name)
    return [folder / name for name in files]


def _read_manifest(folder: Path) -> dict[str, str]:
    try:
        return dict(json.loads((folder / MANIFEST).read_text()))
    except (OSError, ValueError, TypeError):
        return {}


def _forget_bytecode(path: Path) -> None:
    """Python would take a module of the same size, written within the same second, for the old one."""
    if path.suffix == ".py":
        for compiled in path.parent.glob(f"__pycache__/{path.stem}.*.pyc"):
            with suppress(OSError):
                compiled.unlink()


def _digest(content: str | bytes) -> str:
    return hashlib.sha256(content.encode() if isinstance(content, str) else content).hexdigest()
