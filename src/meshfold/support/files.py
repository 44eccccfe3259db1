"""Reading users' text files, and writing files so that a crash never leaves half of one."""

import hashlib
import os
import uuid
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import BinaryIO

import platformdirs

from meshfold.errors import Error

MAX_TEXT_BYTES = 16 << 20


def read_text(path: Path, stream: BinaryIO | None = None) -> str:
    """With a `stream`, the path only names it."""
    try:
        with nullcontext(stream) if stream else path.open("rb") as file:
            raw = file.read(MAX_TEXT_BYTES + 1)
        if len(raw) > MAX_TEXT_BYTES:
            raise Error(f"{path} is over the limit of {MAX_TEXT_BYTES:,} bytes.")
        encoding = "utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
        return raw.decode(encoding).replace("\r\n", "\n").replace("\r", "\n")
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        raise Error(f"{path}: byte {error.start} is not UTF-8. Save the file as UTF-8.") from None


def write_atomically(path: Path, content: str | bytes) -> None:
    write_together([(path, content)])


def write_together(files: Sequence[tuple[Path, str | bytes]]) -> None:
    """Every file is written beside its place before any is moved there, so a failure changes nothing."""
    files = [(Path(os.path.realpath(path)) if os.path.islink(path) else path, content) for path, content in files]
    drafts = [path.parent / f".{uuid.uuid4().hex}.tmp" for path, _ in files]
    folders = {folder for path, _ in files for folder in path.parents if not os.path.lexists(folder)}
    try:
        for (path, content), draft in zip(files, drafts, strict=True):
            if os.path.exists(path) and not os.path.isfile(path):  # Renaming would replace a device or a pipe.
                raise Error(f"cannot write {path}: it is not a plain file. Give a file's name.")
            path.parent.mkdir(parents=True, exist_ok=True)
            draft.write_bytes(content.encode() if isinstance(content, str) else content)
        for (path, _), draft in zip(files, drafts, strict=True):
            os.replace(draft, path)
    except BaseException as failure:
        for draft in drafts:
            with suppress(OSError):
                draft.unlink()
        for folder in sorted(folders, reverse=True):
            with suppress(OSError):
                folder.rmdir()
        if isinstance(failure, OSError):
            raise Error(f"cannot write {path}: {failure.strerror}.") from None
        raise


def cache_folder() -> Path:
    return Path(os.environ.get("MESHFOLD_CACHE") or platformdirs.user_cache_dir("meshfold"))


def write_sealed(path: Path, content: bytes) -> None:
    """With a checksum, for content that would do harm if it were damaged."""
    write_atomically(path, hashlib.sha256(content).digest() + content)


def read_sealed(path: Path) -> bytes | None:
    """None if the file is missing or damaged."""
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    return stored[32:] if hashlib.sha256(stored[32:]).digest() == stored[:32] else None
