"""What every import does around its importer: naming, clipping, counting, writing and reporting."""

import logging
import pkgutil
from collections import Counter
from collections.abc import Collection, Iterator

from etils import epath

from eov_jax.data.importers import FORMATS, ONE_FILE_A_SPLIT
from eov_jax.data.importers.geometry import fit
from eov_jax.data.importers.job import Job
from eov_jax.data.importers.layout import set_root
from eov_jax.data.records import Record, write_records
from eov_jax.data.sources import iter_records
from eov_jax.errors import EovError
from eov_jax.progress import progress_bar

log = logging.getLogger(__name__)

NOTES_SHOWN = 5  # of each kind


def import_records(
    format_name: str, job: Job, out: epath.PathLike, dataset: str | None = None, without: Collection[str] = ()
) -> Counter[str]:
    """Writes a set's records to `out`, less the object classes in `without`. Returns what it counted."""
    if format_name not in FORMATS:
        raise EovError(f"unknown format {format_name!r}; choose from {', '.join(FORMATS)}")
    if not job.path.exists():
        raise EovError(f"{job.path} does not exist")
    if job.split and format_name in ONE_FILE_A_SPLIT:
        raise EovError(f"{format_name} has no --split: give the split's own file")
    target = epath.Path(out)
    if target.exists() and isinstance(next(iter_records(target), (None, None))[1], EovError):
        raise EovError(f"{out} exists and does not hold records, so it is not replaced")
    importer = pkgutil.resolve_name(f"{__package__}.{FORMATS[format_name]}")
    name, counts = dataset or set_root(job.path).name, Counter[str]()

    def finished() -> Iterator[Record]:
        with progress_bar() as progress:
            for record in progress.track(importer(job), description="Importing"):
                record = _finish(record, job, name, without)
                counts.update(
                    records=1,
                    objects=len(record.objects),
                    captions=len(record.captions),
                    conversations=len(record.conversations),
                )
                yield record
        if not counts:
            causes = job.notes.describe(NOTES_SHOWN) or f"It holds no labels in the {format_name} format."
            raise EovError(f"nothing was imported from {job.path}\n{causes}")

    write_records(target, finished())
    _report(job, target.parent / f"{target.name}.notes.txt")
    return +counts


def _finish(record: Record, job: Job, dataset: str, without: Collection[str]) -> Record:
    objects = []
    for thing in record.objects:
        first = record.media[0]
        if thing.label in without:
            job.notes.add("skipped, object of an unwanted class", f"{first.path}: {thing.label}")
        elif fitted := fit(thing, first.size, first.path, job.notes) if first.size else thing:
            objects.append(fitted)
    classes = record.classes and tuple(name for name in record.classes if name not in without)
    return record.model_copy(update={"dataset": dataset, "objects": tuple(objects), "classes": classes})


def _report(job: Job, file: epath.Path) -> None:
    summary, everything = job.notes.describe(NOTES_SHOWN), job.notes.describe()
    if summary == everything:
        file.unlink(missing_ok=True)  # an earlier import's list would now mislead
    else:
        file.write_text(everything + "\n")
        summary += f"\nThe whole list is in {file}"
    if summary:
        log.warning("%s", summary)
