"""Paths that are local or in object storage."""

import contextlib
import os
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path

from etils import epath


def is_remote(path: epath.PathLike) -> bool:
    return "://" in os.fspath(path)


def absolute(path: epath.PathLike) -> epath.Path:
    """As Orbax needs it."""
    return epath.Path(path if is_remote(path) else os.path.abspath(path))


def folder_of(path: epath.PathLike) -> str:
    """The folder that a file's relative paths start from. Links are followed, since `..` follows them."""
    folder = os.fspath(epath.Path(path).parent)
    return folder if is_remote(folder) else os.path.realpath(folder)


@contextlib.contextmanager
def staged(path: epath.PathLike) -> Iterator[Path]:
    """A local draft that takes the place of `path` if the block succeeds, so no reader sees half a file."""
    target = epath.Path(path)
    folder = Path(tempfile.gettempdir() if is_remote(target) else target.parent)
    folder.mkdir(parents=True, exist_ok=True)
    draft = folder / f".{target.name}.{uuid.uuid4().hex[:8]}.partial"
    try:
        yield draft
        if is_remote(target):
            epath.Path(draft).copy(target, overwrite=True)
        else:
            draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
