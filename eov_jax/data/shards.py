"""Self-contained ArrayRecord shards: each entry is a record with the bytes of its files."""

import base64
import contextlib
import itertools
import math
import os
import threading
import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import NamedTuple

import msgpack
import numpy as np
from array_record.python.array_record_data_source import ArrayRecordDataSource
from array_record.python.array_record_module import ArrayRecordWriter
from etils import epath
from pydantic import PositiveInt, ValidationError, field_validator

from eov_jax.config import Settings
from eov_jax.data.files import is_remote, staged
from eov_jax.data.records import Record, parse_record
from eov_jax.data.sources import MANIFEST, PLAN, Source
from eov_jax.errors import EovError, check_version, explain
from eov_jax.progress import progress_bar
from eov_jax.sensors.media import Media

SHARD_VERSION = 1
SHARD_RECORDS = 1024  # at least
MAX_SHARDS = 256  # a reader keeps each open
MAX_RECORD_BYTES = 1 << 30
_SIDECARS = (".aux.xml", ".msk", ".hdr", ".tfw", ".wld", ".prj", ".rpb")


class Manifest(Settings):
    """All that opening needs, so that it reads no record."""

    version: int = SHARD_VERSION
    name: str
    fingerprint: str
    shards: tuple[PositiveInt, ...]  # the number of records in each
    stages: str  # a byte for each record, compressed, in base 64

    @field_validator("version")
    @classmethod
    def _check_version(cls, version: int) -> int:
        check_version("the packed data", version, SHARD_VERSION)
        return version

    def shard_name(self, number: int) -> str:
        return f"records-{number:05}-of-{len(self.shards):05}.array_record"


class _Shard(NamedTuple):
    """ArrayRecord's `FileInstruction`. Given these, it opens a file only to read from it."""

    filename: str
    skip: int
    take: int
    examples_in_shard: int


class Packed(Source):
    def __init__(self, folder: epath.Path) -> None:
        manifest = _read_manifest(folder / MANIFEST)
        self.folder, self.name, self.fingerprint = folder, manifest.name, manifest.fingerprint
        self.stages = np.frombuffer(zlib.decompress(base64.b64decode(manifest.stages)), np.uint8)
        names = [manifest.shard_name(number) for number in range(len(manifest.shards))]
        if missing := set(names) - {file.name for file in folder.iterdir()}:
            raise EovError(f"{folder} lacks {len(missing)} of its shards, among them {min(missing)}")
        root = folder if is_remote(folder) else folder.resolve()
        shards = zip(names, manifest.shards, strict=True)
        self._entries = ArrayRecordDataSource([_Shard(str(root / name), 0, n, n) for name, n in shards])

    def describe(self, index: int) -> str:
        return f"{self.folder}[{index}]"

    def _read(self, index: int) -> Record:
        try:
            line, contents = msgpack.unpackb(self._entries[index])
        except (RuntimeError, ValueError, IndexError) as error:
            raise EovError(f"{self.describe(index)}: its shard cannot be read: {error}") from None
        record = parse_record(line, self.describe(index))
        return record.map_media(lambda media: media.model_copy(update={"content": contents.pop(0)}))


def pack(source: Source, out: epath.PathLike, workers: int = 8) -> Manifest:
    """Writes the shards that `out` does not have yet, then the manifest."""
    folder, each = epath.Path(out), max(SHARD_RECORDS, math.ceil(len(source) / MAX_SHARDS))
    spans = [range(start, min(start + each, len(source))) for start in range(0, len(source), each)]
    manifest = Manifest(
        name=source.name,
        fingerprint=source.fingerprint,
        shards=tuple(map(len, spans)),
        stages=base64.b64encode(zlib.compress(source.stages.tobytes())).decode(),
    )
    present = _claim(folder, manifest)
    missing = {folder / manifest.shard_name(number): span for number, span in enumerate(spans)}
    missing = {file: span for file, span in missing.items() if file.name not in present}
    stop = threading.Event()
    with progress_bar() as progress, ThreadPoolExecutor(workers) as pool:
        bar = progress.add_task("Packing", total=sum(map(len, missing.values())))

        def advance() -> None:
            if stop.is_set():
                raise InterruptedError
            progress.advance(bar)

        try:
            jobs = [pool.submit(_write_shard, source, span, file, advance) for file, span in missing.items()]
            for job in as_completed(jobs):
                job.result()
        finally:
            stop.set()
    _write_manifest(folder / MANIFEST, manifest)
    (folder / PLAN).unlink(missing_ok=True)
    return manifest


def _claim(folder: epath.Path, manifest: Manifest) -> set[str]:
    """Marks the folder as this data's, unless it is another's. Returns the names of its files."""
    present = {file.name for file in folder.iterdir()} if folder.exists() else set()
    drafts = {name for name in present if name.startswith(".") and name.endswith(".partial")}
    marks = [_read_manifest(folder / name) for name in (MANIFEST, PLAN) if name in present]
    if present - drafts and marks[:1] != [manifest]:
        raise EovError(f"{folder} already holds other {'records' if marks else 'files'}; choose a new folder")
    for name in drafts:  # left by a killed run
        (folder / name).unlink()
    _write_manifest(folder / PLAN, manifest)
    return present


def _write_shard(source: Source, span: range, file: epath.Path, advance: Callable[[], None]) -> None:
    options = "group_size:1,zstd:1,max_parallelism:1"
    with staged(file) as draft, contextlib.closing(ArrayRecordWriter(str(draft), options)) as writer:
        for index in span:
            advance()
            record = source[index]
            try:
                contents = [_content(media) for media in record.all_media]
            except (OSError, EovError) as error:
                raise EovError(f"{source.describe(index)}: {error}") from None
            writer.write(msgpack.packb([record.to_json(), contents]))


def _content(media: Media) -> bytes | dict[str, bytes]:
    """A file's bytes; or, by name, those of a folder's files or of a file and its sidecars."""
    if media.content is not None:
        return media.content
    if is_remote(media.name):
        return epath.Path(media.name).read_bytes()
    path = media.name.rstrip(os.sep)
    if os.path.isdir(path):
        walked = os.walk(path, followlinks=True)
        root, files = path, [os.path.join(inner, name) for inner, _, names in walked for name in names]
    else:
        starts = () if media.suffix in (".jpg", ".jpeg", ".png") else (path, os.path.splitext(path)[0])
        sidecars = map("".join, itertools.product(starts, _SIDECARS))
        root, files = os.path.dirname(path), [path, *filter(os.path.isfile, sidecars)]
    if (total := sum(map(os.path.getsize, files))) > MAX_RECORD_BYTES:
        raise EovError(
            f"{path} has {total >> 20:,} MiB, and the limit is {MAX_RECORD_BYTES >> 20:,}; "
            "train from the JSON file, which reads only windows of it"
        )
    contents = {}
    for file in sorted(files):
        with open(file, "rb") as stream:
            contents[file[len(root) :].lstrip(os.sep)] = stream.read()
    return contents.popitem()[1] if files == [path] else contents


def _read_manifest(file: epath.Path) -> Manifest:
    try:
        return Manifest.model_validate_json(file.read_bytes())
    except ValidationError as error:
        raise EovError(f"{file} is not a manifest of packed records: {explain(error)}") from None


def _write_manifest(file: epath.Path, manifest: Manifest) -> None:
    with staged(file) as draft:
        draft.write_text(manifest.model_dump_json(indent=1))
