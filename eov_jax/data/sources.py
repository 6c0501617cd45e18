"""Records by index, from a JSON-lines file, packed shards or a TFDS data set."""

import abc
import codecs
import functools
import hashlib
import os
import re
import zlib
from array import array
from collections.abc import Iterator, Sequence
from typing import cast

import numpy as np
from etils import epath
from jaxtyping import UInt8

from eov_jax.config import Modality, Stage
from eov_jax.data.files import folder_of, is_remote
from eov_jax.data.records import Record, parse_record
from eov_jax.errors import EovError
from eov_jax.sensors.media import Media
from eov_jax.sensors.scene import modality_of

MANIFEST = "manifest.json"  # marks a folder of packed shards
PLAN = "unfinished.json"  # the manifest, until every shard is written
MAX_LINE_BYTES = 64 << 20


def stages_of(modality: Modality) -> tuple[Stage, ...]:
    return (1,) if modality == "natural" else (1, 2) if modality == "optical" else (2,)


def stage_bits(record: Record) -> int:
    """The sum of a record's stages, which are 1 and 2, so that each is a bit."""
    return sum(stages_of(modality_of(record.media)))


class Source(abc.ABC):
    """Thread-safe and picklable. Its records have their paths resolved, and an `id` and a `dataset`."""

    name: str
    fingerprint: str  # of the content, not of where it lies
    stages: UInt8[np.ndarray, " records"]  # the `stage_bits` of each record

    @abc.abstractmethod
    def _read(self, index: int) -> Record: ...

    @abc.abstractmethod
    def describe(self, index: int) -> str:
        """Where a record is, for messages."""

    def __len__(self) -> int:
        return len(self.stages)

    def __getitem__(self, index: int) -> Record:
        return self._read(range(len(self))[index])

    def __iter__(self) -> Iterator[Record]:
        return map(self._read, range(len(self)))

    def indices(self, stage: Stage) -> Sequence[int]:
        """The records that a stage trains on, unless the run says otherwise."""
        chosen = self.stages & stage
        return range(len(self)) if chosen.all() else cast(Sequence[int], np.flatnonzero(chosen))


class JsonLines(Source):
    """Opening validates every line, and keeps 21 bytes for each."""

    def __init__(self, path: epath.PathLike) -> None:
        self.path, self.folder, self.name = os.fspath(path), folder_of(path), epath.Path(path).stem
        self._file = self.path if is_remote(path) else os.path.abspath(path)
        digest, offsets, details, stages = hashlib.sha256(), array("Q"), array("I"), bytearray()
        for number, offset, line in _lines(path):
            stages.append(stage_bits(parse_record(line, f"{path}:{number}")))
            offsets.append(offset)
            details.extend((number, len(line), zlib.crc32(line)))
            digest.update(line + b"\n")
        if not stages:
            raise EovError(f"{path} holds no records")
        self.fingerprint, self.stages = digest.hexdigest(), np.frombuffer(stages, np.uint8)
        self._offsets, self._details = np.asarray(offsets), np.asarray(details).reshape(-1, 3)

    def describe(self, index: int) -> str:
        return f"{self.path}:{self._details[index, 0]}"

    def _read(self, index: int) -> Record:
        _, length, checksum = self._details[index].tolist()
        with epath.Path(self._file).open("rb") if is_remote(self._file) else open(self._file, "rb") as file:
            file.seek(int(self._offsets[index]))
            line = file.read(length)
        if zlib.crc32(line) != checksum:
            raise EovError(f"{self.describe(index)}: the file has changed since it was opened")
        return _complete(parse_record(line, self.path), self.folder, self.name, index)


def open_source(path: epath.PathLike) -> Source:
    """A JSON-lines file, a folder of shards, or a TFDS folder, which may end in `:split=S,sensor=S`."""
    folder, options = _split_options(path)
    if not folder.is_dir():
        return JsonLines(path)
    if (folder / "dataset_info.json").exists():
        from eov_jax.data.sources_tfds import Tfds

        return Tfds(folder, **options)
    if (folder / MANIFEST).exists() and not options:
        from eov_jax.data.shards import Packed

        return Packed(folder)
    if (folder / PLAN).exists():
        raise EovError(f"{path} is only partly packed; run the same `eov data pack` again to finish it")
    raise EovError(f"{path} holds neither packed records nor a TFDS data set; see `eov data import`")


def iter_records(path: epath.PathLike, unanswered: bool = False) -> Iterator[tuple[str, Record | EovError]]:
    """Each record with its place, in one pass. A bad one comes as its error, and the rest follow.

    With `unanswered`, a conversation may end in a question, as it does for prediction.
    """
    if _split_options(path)[0].is_dir():
        source = open_source(path)
        for index in range(len(source)):
            try:
                yield source.describe(index), source[index]
            except EovError as error:
                yield source.describe(index), error
        return
    folder, name = folder_of(path), epath.Path(path).stem
    for index, (number, _, line) in enumerate(_lines(path)):
        where = f"{path}:{number}"
        try:
            yield where, _complete(parse_record(line, where, unanswered), folder, name, index)
        except EovError as error:
            yield where, error


def _split_options(path: epath.PathLike) -> tuple[epath.Path, dict[str, str]]:
    options = re.search(r":((?:split|sensor)=[^,=]+(?:,(?:split|sensor)=[^,=]+)?)$", os.fspath(path))
    if not options:
        return epath.Path(path), {}
    return epath.Path(options.string[: options.start()]), dict(
        pair.split("=") for pair in options[1].split(",")
    )


def _lines(path: epath.PathLike) -> Iterator[tuple[int, int, bytes]]:
    """The number, offset and content of each line that is not blank."""
    if not epath.Path(path).exists():
        raise EovError(f"{path} does not exist")
    with epath.Path(path).open("rb") as file:
        end = 0
        for number, raw in enumerate(iter(functools.partial(file.readline, MAX_LINE_BYTES), b""), 1):
            if len(raw) == MAX_LINE_BYTES:
                raise EovError(f"{path}:{number}: a record is limited to {MAX_LINE_BYTES >> 20} MiB")
            end += len(raw)
            rest = raw.removeprefix(codecs.BOM_UTF8).lstrip()
            if rest:
                yield number, end - len(rest), rest.rstrip()


def _complete(record: Record, folder: str, dataset: str, index: int) -> Record:
    def resolve(media: Media) -> Media:
        if media.path is None or is_remote(media.path):
            return media
        return media.model_copy(update={"path": os.path.join(folder, media.path)})

    if not (record.id and record.dataset):
        record = record.model_copy(
            update={"id": record.id or str(index), "dataset": record.dataset or dataset}
        )
    return record.map_media(resolve)
