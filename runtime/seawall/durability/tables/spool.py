"""What was read, kept on disk until its answers come. The source may be gone by then."""

import pickle
import tempfile
import threading
import weakref
from collections.abc import Iterator
from typing import Any

_BLOCK = 2**20  # bytes


class Spool:
    """Items that are added once and read in order, any number of times."""

    def __init__(self, *, is_plain: bool = True) -> None:
        self._is_plain = is_plain  # it holds no objects of the user's own
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._lock = threading.Lock()  # readers share the file's position
        self._starts: list[int] = []
        self._block: list[bytes | int] = []
        self._size = 0
        self._held: list[Any] = []  # what cannot be pickled; its place here is stored instead

    def append(self, item: Any) -> None:
        try:
            data = pickle.dumps(item)
            if not self._is_plain:
                pickle.loads(data)  # some objects fail only on the way back
        except Exception:
            self._block.append(len(self._held))
            self._held.append(item)
            return
        self._block.append(data)
        self._size += len(data)
        if self._size > _BLOCK:
            self._starts.append(self._file.tell())
            pickle.dump(self._block, self._file)
            self._block, self._size = [], 0

    def __iter__(self) -> Iterator[Any]:
        for block in self._blocks():
            for each in block:
                yield self._held[each] if isinstance(each, int) else pickle.loads(each)

    def _blocks(self) -> Iterator[list[bytes | int]]:
        for start in self._starts:
            with self._lock:
                self._file.seek(start)
                block = pickle.load(self._file)
            yield block
        yield self._block
