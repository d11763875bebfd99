"""The tuning database: one SQLite table. Each result is a transaction of its own."""

from __future__ import annotations

import json
import os
import sqlite3
import warnings
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from rockfuse.build import settings
from rockfuse.build.workers.protocol import Choice, Key
from rockfuse_runtime import Error

VERSION = 1
# SQLite's mark of whose file it is: "rock".
APPLICATION_ID = 0x726F636B
_WAIT_SECONDS = 60

_TABLE = """
    CREATE TABLE results (
        chip TEXT NOT NULL, problem TEXT NOT NULL, fusion TEXT NOT NULL, forced TEXT NOT NULL,
        solver TEXT NOT NULL, config TEXT NOT NULL, seconds REAL, candidates INTEGER NOT NULL,
        PRIMARY KEY (chip, problem, fusion, forced)
    )"""
# A time beats no time, and a shorter one a longer.
_RECORD = """
    INSERT INTO results VALUES (?, ?, ?, ?, ?, ?, ?, ?)
    ON CONFLICT (chip, problem, fusion, forced) DO UPDATE SET
        (solver, config, seconds, candidates) =
        (excluded.solver, excluded.config, excluded.seconds, excluded.candidates)
    WHERE seconds IS NULL OR excluded.seconds < seconds"""

Choices = dict[Key, Choice]


@dataclass(frozen=True)
class Result:
    """`seconds` is None where no GPU timed it. `candidates` is how many were tried."""

    choice: Choice
    seconds: float | None
    candidates: int


class Database:
    def __init__(self, path: str | os.PathLike[str] | None = None) -> None:
        self.path = Path(path) if path else settings.tuning_db()

    def results(self, chip: str) -> dict[Key, Result]:
        if not self.path.exists():
            return {}
        with self._open() as connection:
            if not self._has_table(connection):
                return {}
            rows = connection.execute(
                "SELECT * FROM results WHERE chip = ? ORDER BY 2, 3, 4", [chip]
            )
            return {
                Key(*key): Result(Choice(solver, dict(json.loads(config))), seconds, candidates)
                for _, *key, solver, config, seconds, candidates in rows
            }

    def choices(self, chip: str) -> Choices:
        """A compile does not need the database, so one that cannot be read only earns a warning."""
        try:
            return {key: result.choice for key, result in self.results(chip).items()}
        except Error as error:
            warnings.warn(f"{error}; compiling without it", stacklevel=4)
            return {}

    def record(self, chip: str, key: Key, result: Result) -> None:
        with self.writing() as connection:
            choice = (result.choice.solver, json.dumps(result.choice.config))
            connection.execute(_RECORD, (chip, *key, *choice, result.seconds, result.candidates))

    @contextmanager
    def writing(self) -> Iterator[sqlite3.Connection]:
        """One transaction, on a database that is made if there is none."""
        with self._open(create=True) as connection:
            connection.execute("BEGIN IMMEDIATE")
            if not self._has_table(connection):
                connection.execute(_TABLE)
                connection.execute(f"PRAGMA application_id = {APPLICATION_ID}")
            connection.execute(f"PRAGMA user_version = {VERSION}")
            yield connection
            connection.execute("COMMIT")

    @contextmanager
    def _open(self, *, create: bool = False) -> Iterator[sqlite3.Connection]:
        try:
            if create:
                self.path.parent.mkdir(parents=True, exist_ok=True)
            with closing(
                sqlite3.connect(self.path.absolute(), _WAIT_SECONDS, isolation_level=None)
            ) as connection:
                yield connection
        except (OSError, sqlite3.Error, ValueError, TypeError) as error:
            raise Error(
                f"cannot use the tuning database {self.path}: {error}; "
                f"{settings.TUNING_DB} can name another"
            ) from error

    def _has_table(self, connection: sqlite3.Connection) -> bool:
        query = (
            "SELECT *, (SELECT count(*) FROM sqlite_master) "
            "FROM pragma_application_id, pragma_user_version"
        )
        owner, version, tables = connection.execute(query).fetchone()
        if tables and owner != APPLICATION_ID:
            raise ValueError("it is another program's database")
        if version > VERSION:
            raise ValueError(f"it has version {version}, and this rockfuse reads up to {VERSION}")
        return bool(tables)
