"""Writes a back end's files to a folder, without ever overwriting a file that meshfold did not write."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path

from meshfold.errors import Error
from meshfold.files import write_atomically

MANIFEST = ".meshfold-files.json"


def write_files(folder: Path, files: Mapping[str, str | bytes]) -> list[Path]:
    """`files` maps relative paths to their contents. Nothing is written unless everything can be."""
    try:
        ours = dict(json.loads((folder / MANIFEST).read_text()))
    except (OSError, ValueError, TypeError):
        ours = {}
    for name, text in files.items():
        path = folder / name
        if path.exists() and (not path.is_file() or _digest(path.read_bytes()) not in (ours.get(name), _digest(text))):
            raise Error(f"{path} was not written by meshfold, or has been edited. Move it, or choose another folder.")
    for name, text in files.items():
        write_atomically(folder / name, text)
        ours[name] = _digest(text)
    write_atomically(folder / MANIFEST, json.dumps(ours, indent=2, sort_keys=True))
    return [folder / name for name in files]


def _digest(content: str | bytes) -> str:
    return hashlib.sha256(content.encode() if isinstance(content, str) else content).hexdigest()
