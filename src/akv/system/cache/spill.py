"""Idle conversations on disk. Nothing that goes wrong there is an error: the entries are computed again.

A released hold's entries stay in their slots until they are evicted, so they are written a slice at each step, and any
that are about to be evicted at once. No step waits for a whole conversation, and none is ever copied whole.
"""

import logging
import os
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from akv.system.cache.history import History
from akv.system.cache.marks import Ending, Mark, longest_match
from akv.system.cache.runs import Ints
from akv.system.cache.spill_file import Reader, Storage, Writer
from akv.system.cache.spill_folder import SpillFolder
from akv.system.cache.tree import checkpoints_among

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Source:
    """A file that has some of a history's entries."""

    mark: Mark
    reader: Reader
    shared_stop: int  # its entries before this index are the history's

    @property
    def indices(self) -> Ints:
        return self.reader.indices[: np.searchsorted(self.reader.indices, self.shared_stop)]

    def checkpoints(self, state_slots: int) -> list[int]:
        """The indices of those that are the history's."""
        indices = checkpoints_among(self.reader.indices, state_slots)
        return [int(index) for index in indices if index <= self.shared_stop]


class Spill:
    def __init__(self, folder: SpillFolder, model: str, storage: Storage, step_bytes: int = 64 << 20) -> None:
        """`model` is 32 hexadecimal digits, which differ wherever the bytes of an entry could."""
        self.folder = folder
        self.step_tokens = max(1, step_bytes // storage.entry_bytes)
        self.spilled_tokens = 0
        self._model, self._storage = model, storage
        self._marks = folder.marks(model)
        self._writers: dict[Mark, Writer] = {}
        self._is_failing = False

    @property
    def busy(self) -> bool:
        return bool(self._writers)

    def begin(self, mark: Mark, ending: Ending, indices: Ints, slots: Ints) -> None:
        """From now on the caller must say before it evicts anything."""
        if mark in self._writers:
            self._write(mark, 0)
        writer = Writer(self.folder.file_for(self._model, mark), self._storage, ending, indices, slots)
        if writer.size_bytes > self.folder.limit_bytes:
            return
        try:
            self.folder.make_room(writer.size_bytes)
            self._marks = self.folder.marks(self._model)
            writer.create()
        except OSError as error:
            self._give_up(writer, error)
        else:
            self._writers[mark] = writer

    def advance(self) -> None:
        budget_tokens = self.step_tokens
        for mark, writer in list(self._writers.items()):
            if count := min(budget_tokens, writer.left):
                self._write(mark, writer.left - count)
                budget_tokens -= count

    def before_evicting(self, slots: Ints) -> None:
        for mark, writer in list(self._writers.items()):
            if len(rows := np.flatnonzero(np.isin(writer.slots[: writer.left], slots))):
                self._write(mark, int(rows[0]))

    def finish(self) -> None:
        for mark in list(self._writers):
            self._write(mark, 0)

    def find(self, history: History, salt: str, first_missing: int) -> Source | None:
        while mark := longest_match([*self._marks, *self._writers], history, salt, first_missing):
            if mark in self._writers:
                self._write(mark, 0)
                continue
            try:
                reader = Reader(self.folder.file_for(self._model, mark), self._storage)
            except Exception as error:  # the library's errors for a file of any content are too many to list
                self._discard(mark, error)
            else:
                return Source(mark, reader, reader.ending.shared_stop(history, mark.anchor))
        return None

    def read(self, source: Source, indices: Ints, slots: Ints) -> bool:
        try:
            source.reader.read(indices, slots)
        except Exception as error:
            self._discard(source.mark, error)
            return False
        return True

    def retire(self, source: Source) -> None:
        """Its conversation is back in memory, so it is the first to go. Until then it is there in case of a crash."""
        with suppress(OSError):
            os.utime(source.reader.path, (0, 0))

    def _write(self, mark: Mark, left: int) -> None:
        writer = self._writers[mark]
        try:
            writer.write_until(left)
        except Exception as error:  # a full disk, or no memory for a piece
            self._give_up(self._writers.pop(mark), error)
            return
        if not left:
            del self._writers[mark]
            self._marks.add(mark)
            self.folder.added(writer.path, writer.draft, writer.size_bytes)
            self.spilled_tokens += writer.tokens
            self._is_failing = False

    def _give_up(self, writer: Writer, error: Exception) -> None:
        self.folder.remove(writer.draft)
        if not self._is_failing:
            logger.warning("Cannot spill to %s: %s. Evicted entries will be computed again.", self.folder.path, error)
        self._is_failing = True

    def _discard(self, mark: Mark, error: Exception) -> None:
        path = self.folder.file_for(self._model, mark)
        if not isinstance(error, FileNotFoundError):
            logger.warning("Cannot use %s: %s. Its entries will be computed again.", path, error)
        self._marks.discard(mark)
        self.folder.remove(path)
