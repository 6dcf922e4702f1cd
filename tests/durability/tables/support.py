"""Tables with made-up answers."""

from seawall import Usage
from seawall.durability.tables.reading import Table
from seawall.durability.tables.results import Row, RowError, Rows

FAILED = Row("failed", error=RowError("TIMEOUT", "no answer in 60 s"))


def read(source, **options):
    return [row for _, row in Table(source, **options).rows()]


def answered(source, answers=None, *, schema=None, is_embedding=False, limit=None):
    table = Table(source, limit=limit)
    count = sum(1 for _ in table.rows())
    answers = answers or [Row("whole", text=f"a{n}") for n in range(count)]
    return Rows(table, answers, schema=schema, is_embedding=is_embedding, usage=Usage(3, 4))


def saved(folder, content, name="in.csv"):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder / name
