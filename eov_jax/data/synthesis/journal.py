"""Every reply that was paid for, saved as it arrives. A run that starts again reads them and asks no more."""

import hashlib
import json
import sqlite3
import threading
from pathlib import Path

from eov_jax.data.endpoint import Reply
from eov_jax.errors import EovError, check_version

JOURNAL_VERSION = 1


class Journal:
    """A SQLite file, so that a kill leaves no half-written entry. Thread-safe; one run holds it at a time."""

    def __init__(self, path: Path | None) -> None:
        """With no path it lives in memory."""
        self._lock = threading.Lock()
        self._database = sqlite3.connect(path or ":memory:", 0, isolation_level=None, check_same_thread=False)
        try:
            self._database.execute("PRAGMA locking_mode = EXCLUSIVE")
            check_version(
                str(path), self._database.execute("PRAGMA user_version").fetchone()[0], JOURNAL_VERSION
            )
            self._database.executescript(f"""
                PRAGMA user_version = {JOURNAL_VERSION};
                CREATE TABLE IF NOT EXISTS replies (request BLOB PRIMARY KEY, text TEXT, truncated INTEGER);
            """)
        except sqlite3.DatabaseError as error:
            self.close()
            cause = "another run is using it" if "locked" in str(error) else error
            raise EovError(f"cannot open the journal {path}: {cause}") from None

    def get(self, request: object) -> Reply | None:
        """`request` is whatever tells one request from another, in values that JSON can hold."""
        with self._lock:
            query = "SELECT text, truncated FROM replies WHERE request = ?"
            row = self._database.execute(query, [_digest(request)]).fetchone()
        return row and Reply(row[0], bool(row[1]))

    def put(self, request: object, reply: Reply) -> None:
        with self._lock:
            row = _digest(request), reply.text, reply.truncated
            self._database.execute("INSERT OR IGNORE INTO replies VALUES (?, ?, ?)", row)

    def close(self) -> None:
        self._database.close()


def _digest(request: object) -> bytes:
    return hashlib.sha256(json.dumps(request).encode()).digest()
