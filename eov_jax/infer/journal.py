"""The output of `eov predict`: JSON lines that grow a record at a time, and that a later run resumes."""

import json
import tempfile
import time
from array import array
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import groupby
from pathlib import Path
from typing import Any

import jax
import numpy as np
from etils import epath
from jax.experimental.multihost_utils import broadcast_one_to_all
from jaxtyping import Bool

from eov_jax.data.files import is_remote, staged
from eov_jax.errors import EovError, check_version
from eov_jax.sharding.hosts import any_host, is_leader

FORMAT_VERSION = 1
_BOOKKEEPING = ("version", "record", "key", "rows")  # a record's index, its key, and how many rows it has
_UPLOAD_SECONDS = 600

Row = dict[str, Any]
Done = Bool[np.ndarray, " records"]
Write = Callable[[int, int, list[Row]], None]


@contextmanager
def open_journal(out: str, keys: Iterator[int]) -> Iterator[tuple[Done, Write]]:
    """Which records `out` already answers, and `write(record, key, rows)`, which only the first host heeds.

    `keys` has a number, never 0, for each record. A file written for other keys is refused untouched.
    """
    with tempfile.TemporaryDirectory() as scratch:
        local = Path(scratch, "rows.jsonl") if is_remote(out) else Path(out)  # object storage cannot append
        done = _from_leader(lambda: _keep_whole_records(epath.Path(out), local, keys))
        if not is_leader():
            yield done, lambda *_: None
            return
        uploaded = time.monotonic()

        def upload() -> None:
            nonlocal uploaded
            if is_remote(out):
                epath.Path(local).copy(out, overwrite=True)
            uploaded = time.monotonic()

        def write(record: int, key: int, rows: list[Row]) -> None:
            head = dict(zip(_BOOKKEEPING, (FORMAT_VERSION, record, key, len(rows)), strict=True))
            file.writelines(json.dumps(head | row) + "\n" for row in rows)
            file.flush()
            if time.monotonic() > uploaded + _UPLOAD_SECONDS:
                upload()

        try:
            with local.open("a", encoding="utf-8") as file:
                yield done, write
        finally:
            upload()


def _from_leader(read: Callable[[], Done]) -> Done:
    """What the first host reads; if it fails, every host does."""
    if jax.process_count() == 1:
        return read()
    try:
        done = read() if is_leader() else np.zeros(0, bool)
    except (EovError, OSError):
        any_host(True)
        raise
    if any_host(False):
        raise EovError("the first host could not open the output; its log says why")
    count = int(broadcast_one_to_all(np.int32(len(done))))
    return broadcast_one_to_all(np.pad(done, (0, count + 1 - len(done)))).astype(bool)


def _keep_whole_records(out: epath.Path, kept: Path, keys: Iterator[int]) -> Done:
    """Copies all but the error rows, whose records are tried again, and a record that was cut short."""
    stored = array("I")
    with staged(kept) as draft, draft.open("wb") as file:
        for record, group in groupby(_stored_rows(out), key=lambda pair: pair[0]["record"]):
            rows, lines = zip(*group, strict=True)
            if len(rows) == rows[0]["rows"] and "error" not in rows[0]:
                stored.extend([0] * (record + 1 - len(stored)))
                stored[record] = rows[0]["key"]
                file.writelines(lines)
        for record, key in enumerate(stored):
            if key not in (next(keys, 0), 0):
                raise EovError(
                    f"{out} answers record {record} with other data, weights or settings: "
                    "choose another --out, or delete it"
                )
    return np.asarray(stored) != 0


def _stored_rows(out: epath.Path) -> Iterator[tuple[Row, bytes]]:
    if not out.exists():
        return
    with out.open("rb") as file:
        for number, line in enumerate(file, 1):
            try:
                text = line.decode("utf-8-sig").strip()
                if not text:
                    continue
                row = json.loads(text)
                check_version(f"{out}:{number}", row["version"], FORMAT_VERSION)
                array("I", [row[name] for name in _BOOKKEEPING])
            except (ValueError, TypeError, KeyError, OverflowError):
                start = f'{{"version": {FORMAT_VERSION}, "record": '.encode()
                if not line.endswith(b"\n") and line.startswith(start[: len(line)]):
                    return  # the run was killed while it wrote this line
                raise EovError(
                    f"{out}:{number} is not a row of `eov predict`, so the file is left alone"
                ) from None
            yield row, f"{text}\n".encode()
