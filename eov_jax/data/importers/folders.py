"""Sets whose labels are their folders."""

from collections.abc import Iterator
from pathlib import Path

from eov_jax.data.importers.job import Job
from eov_jax.data.importers.layout import MEDIA_SUFFIXES, walk
from eov_jax.data.records import Record
from eov_jax.errors import EovError


def read_class_folders(job: Job) -> Iterator[Record]:
    """PATH/<class>/<image or video>, at any depth below the class."""
    root = job.label_folder()
    if job.split and job.split.lower() != root.name.lower():
        raise EovError(f"{job.path} has no folder for the split {job.split!r}")
    files = {}
    for file in walk(root, None):
        parts = Path(file).relative_to(root).parts
        if len(parts) > 1 and Path(file).suffix.lower() in MEDIA_SUFFIXES:
            files[file] = parts
        else:
            job.notes.add("skipped, not an image or video in a class folder", file)
    choices = tuple(sorted({parts[0] for parts in files.values()}))
    for file, parts in files.items():
        if media := job.media(file):
            yield Record(id="/".join(parts), media=(media,), labels=parts[:1], label_choices=choices)
