"""A line's job is named for what it asks, so no edit can give one line another's answer."""

import hashlib
import sqlite3
from itertools import count
from zlib import crc32

import msgspec

from seawall_machines.jobs.job import JobRequest

from ...stores.jobs import decode_job

_BLOCK, _MOST_BLOCKS = 2048, 128  # bytes; no cache keeps a shorter prefix than one block
_sorted_json = msgspec.json.Encoder(order="sorted").encode
# Earlier folders had a line's id in its name too. Names that stay the same keep their ranks.
_RENAME = """
    BEGIN;
    CREATE TABLE moved AS SELECT id, digest, min(place) AS place FROM (
        SELECT id, digest_of(CAST(body AS BLOB)) AS digest, rowid AS place FROM store.jobs
        UNION ALL SELECT id, digest_of(CAST(body AS BLOB)), rowid + (1 << 40) FROM store.shelf
    ) WHERE digest NOTNULL GROUP BY id;
    CREATE TABLE renamed (old TEXT PRIMARY KEY, new TEXT);
    INSERT INTO renamed SELECT id, name FROM (
        SELECT id, is_same, digest || '-' || (
            max(iif(is_same, CAST(substr(id, 26) AS INTEGER), 0)) OVER (PARTITION BY digest)
            + row_number() OVER (PARTITION BY digest, is_same ORDER BY place)
        ) AS name FROM (SELECT *, substr(id, 1, 24) = digest AS is_same FROM moved)
    ) WHERE NOT is_same;
    UPDATE store.jobs SET id = (SELECT new FROM renamed WHERE old = id)
    WHERE id IN (SELECT old FROM renamed);
    UPDATE store.shelf SET id = (SELECT new FROM renamed WHERE old = id)
    WHERE id IN (SELECT old FROM renamed);
    INSERT OR IGNORE INTO store.owners SELECT new, id FROM lines CROSS JOIN renamed
    ON old = digest_of(CAST(body AS BLOB), id) || '-1'
    WHERE id > '' AND EXISTS (SELECT 1 FROM renamed);
    CREATE TABLE store.timing (within REAL, began REAL);
    COMMIT;
"""
# The requests that are repeated, now or earlier, and whose lines are not in the order they were.
_REORDERED = """
    SELECT digest, json_group_array(json_array(number, id)) FROM lines WHERE digest IN (
        SELECT digest FROM lines CROSS JOIN names USING (number) CROSS JOIN store.owners USING (job)
        WHERE id > '' AND owner != id AND (job != digest || '-1' OR digest || '-2' IN repeats)
    ) GROUP BY digest
"""
_REPEATS = """
    CREATE TABLE repeats (job TEXT PRIMARY KEY);
    INSERT INTO repeats SELECT job FROM names WHERE job GLOB '*-2'
    UNION SELECT job FROM store.owners WHERE job GLOB '*-2';
"""
_NOTE_OWNERS = """
    INSERT INTO store.owners SELECT job, id FROM lines CROSS JOIN names USING (number)
    WHERE id > '' ORDER BY job ON CONFLICT (job) DO UPDATE SET owner = excluded.owner
    WHERE owner != excluded.owner
"""


def digest_of(request: JobRequest, id: object = None) -> str:
    asked = id, request.prompt or {"api": request.api}, request.model, request.params
    return hashlib.blake2b(_sorted_json(asked), digest_size=12).hexdigest()


def prefix_of(request: JobRequest) -> bytes:
    """Sorted by this, rows that begin alike are together. Short ones keep the input's order."""
    prompt, params = request.prompt, request.params
    if isinstance(prompt, str) and len(prompt) * 4 < _BLOCK:
        return b""
    parts = params.get("system") or params.get("instructions"), params.get("messages")
    text = memoryview(msgspec.json.encode((*parts, prompt or params.get("input"))))
    starts = range(0, min(len(text) // _BLOCK, _MOST_BLOCKS) * _BLOCK, _BLOCK)
    return b"".join(crc32(text[start : start + _BLOCK]).to_bytes(4) for start in starts)


def keep_owners(db: sqlite3.Connection) -> None:
    """Of lines that ask the same, each id keeps its answer. The others take those that are left."""
    db.executescript(_REPEATS)
    with db:
        db.execute("BEGIN")
        for digest, listed in db.execute(_REORDERED).fetchall():
            query = "SELECT owner, job FROM store.owners WHERE job BETWEEN ? AND ?"
            owned = dict(db.execute(query, (digest, f"{digest}.")).fetchall())
            lines = sorted(msgspec.json.decode(listed))
            taken = {owned.get(id) for _, id in lines}
            free = (job for rank in count(1) if (job := f"{digest}-{rank}") not in taken)
            named = [(owned.get(id) or next(free), number) for number, id in lines]
            db.executemany("UPDATE names SET job = ? WHERE number = ?", named)
        db.execute(_NOTE_OWNERS)


def stored_digest(body: bytes, id: str = "null") -> str | None:
    try:
        return digest_of(decode_job(body).request, msgspec.json.decode(id))
    except ValueError:  # damaged, so its line is sent again
        return None


def has_table(db: sqlite3.Connection, name: str) -> bool:
    return bool(db.execute("SELECT 1 FROM store.sqlite_master WHERE name = ?", (name,)).fetchone())


def rename_earlier_answers(db: sqlite3.Connection) -> None:
    if not has_table(db, "timing"):
        db.create_function("digest_of", -1, stored_digest)
        db.executescript(_RENAME)
