"""Sets whose labels are their folders."""

from collections.abc import Iterator
from pathlib import Path

from eov_jax.data.importers.job import Job
from eov_jax.data.importers.layout import walk
from eov_jax.data.records import Record
from eov_jax.errors import EovError


def read_class_folders(job: Job) -> Iterator[Record]:
    """PATH/<class>/<image or video>, at any depth below the class."""
    root = job.label_folder()
    if job.split and job.split.lower() != root.name.lower():
        raise EovError(f"{job.path} has no folder for the split {job.split!r}")
    files = {file: Path(file).relative_to(root).parts for file in walk(root)}
    choices = tuple(sorted({parts[0] for parts in files.values() if len(parts) > 1}))
    for file, parts in files.items():
        if len(parts) == 1:
            job.notes.add("skipped, file outside the class folders", file)
        elif media := job.media(file):
            yield Record(id="/".join(parts), media=(media,), labels=parts[:1], label_choices=choices)
