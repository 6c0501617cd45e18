"""Sets whose labels are their folders."""

from collections.abc import Iterator
from pathlib import Path

from eov_jax.data.importers.job import Job
from eov_jax.data.importers.layout import set_root, walk
from eov_jax.data.records import Record
from eov_jax.errors import EovError


def read_class_folders(job: Job) -> Iterator[Record]:
    """PATH/<class>/<image or video>, at any depth below the class."""
    root = job.path / (job.split or "")
    if not root.is_dir():
        raise EovError(f"{root} is not a folder; expected a folder with one subfolder for each class")
    files = {file: Path(file).relative_to(root).parts for file in walk(root)}
    choices = tuple(sorted({parts[0] for parts in files.values() if len(parts) > 1}))
    if choices and all(set_root(root / name).name != name for name in choices):
        raise EovError(
            f"{root} holds {', '.join(choices)}, which are not classes; give the folder of one split"
        )
    for file, parts in files.items():
        if len(parts) == 1:
            job.notes.add("skipped, file outside the class folders", file)
        elif media := job.media(file):
            yield Record(id="/".join(parts), media=(media,), labels=parts[:1], label_choices=choices)
