"""Conversion in either direction. The destination appears whole or not at all."""

import contextlib
import logging
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from etils import epath

from eov_jax.data.files import is_remote
from eov_jax.errors import EovError
from eov_jax.weights.export import export
from eov_jax.weights.folder import StoredModel, copy_model

log = logging.getLogger(__name__)


def to_torch(model: StoredModel, destination: epath.PathLike, dropped: Sequence[str] = ()) -> None:
    if is_remote(destination):
        raise EovError(f"{destination}: a Hugging Face folder must be on a local disk")
    with _new_folder(destination) as folder:
        export(model, Path(folder), dropped)
    log.info("Wrote the Hugging Face folder %s", destination)


def to_orbax(model: StoredModel, destination: epath.PathLike) -> None:
    with _new_folder(destination) as folder:
        copy_model(model, folder)
    log.info("Wrote the model folder %s", destination)


def is_taken(destination: epath.PathLike) -> bool:
    path = epath.Path(destination)
    return path.exists() and (not path.is_dir() or any(path.iterdir()))


@contextlib.contextmanager
def _new_folder(destination: epath.PathLike) -> Iterator[epath.Path]:
    if is_taken(destination):
        raise EovError(f"{destination} already exists, and is never overwritten: remove it or choose another")
    if is_remote(destination):
        try:
            yield epath.Path(destination)
        except BaseException:
            epath.Path(destination).rmtree(missing_ok=True)
            raise
        return
    target = Path(destination).resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(".partial", f".{target.name}.", target.parent) as scratch:
        draft = Path(scratch, target.name)
        draft.mkdir()
        yield epath.Path(draft)
        draft.rename(target)  # fails if a folder with files has appeared there meanwhile
