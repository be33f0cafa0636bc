"""The folder of slot files: private, bounded, and trusted no further than each file's checksum."""

import hashlib
import json
import os
import re
import secrets
import threading
import weakref
import zlib
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from akv.system.cache import History, Operation
from akv.system.llamacpp.contents import Contents

_OURS = re.compile(r"akv-[0-9a-f]{16}-[0-9a-f]{16}\.(slot|keys|json)")
_MOST_FILES = 768  # each request looks through what they hold
_KEPT_ANCESTORS = {True: 2, False: 4}  # of a conversation, by whether a slot rewinds
_REMEMBERED_LOSSES = 32


class OwnedFile:
    """Removed, with its description, once nothing refers to it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.checksum: Future[int] = Future()
        self.removal = weakref.finalize(self, _remove, path)

    def is_intact(self) -> bool:
        try:
            return self.checksum.result() == _checksum(self.path)
        except OSError:
            return False


@dataclass(frozen=True, slots=True, eq=False)
class Saved:
    file: OwnedFile
    contents: Contents
    is_fork: bool = False  # several conversations begin so


class SlotFolder:
    """Safe to share between threads. Other servers may be using the folder too, under their own identity or ours."""

    def __init__(self, path: Path, identity: str, limit_bytes: int, is_lasting: bool) -> None:
        """`identity` differs between any two servers that would compute other entries."""
        self.path, self.is_lasting, self._limit_bytes = path, is_lasting, limit_bytes
        self._prefix = f"akv-{hashlib.sha256(identity.encode()).hexdigest()[:16]}-"
        self.saved: list[Saved] = []  # replaced, never changed
        self.lost: deque[tuple[str, History]] = deque(maxlen=_REMEMBERED_LOSSES)  # with their salts
        self.size_bytes = self.saved_tokens = self.evicted_tokens = 0
        self.pool = ThreadPoolExecutor(min(os.cpu_count() or 1, 4), "akv-slot-files")
        self._files: weakref.WeakValueDictionary[str, OwnedFile] = weakref.WeakValueDictionary()
        self._in_use: list[Saved | None] = []
        self._lock = threading.RLock()
        for _, name, _ in self._listing():
            if name.startswith(self._prefix) and name.endswith(".json"):
                try:
                    self.saved.append(self._read_description(path / name))
                except (OSError, ValueError, LookupError, TypeError, OverflowError):
                    _remove(path / name)
        self._trim()

    def new_file(self, suffix: str = ".slot") -> OwnedFile:
        """Only a name, since ext4 sends a file straight to the disk if it is written over another. Raises `OSError`."""
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        return self._own(f"{self._prefix}{secrets.token_hex(8)}{suffix}")

    def seal(self, file: OwnedFile) -> None:
        """Its checksum is taken in the background."""
        file.checksum = self.pool.submit(_sealed, file.path)

    def keep(self, file: OwnedFile, contents: Contents, rewinds: bool, is_fork: bool = False) -> None:
        """It takes the place of earlier states of its conversation, but for a few that it cannot go back to."""
        saved = Saved(file, contents, is_fork)
        file.checksum = self.pool.submit(self._describe, saved)
        with self._lock:
            self.saved = [*self._not_replaced_by(contents, rewinds), saved]
            self.saved_tokens += contents.history.active_tokens
            if sum(size for _, name, size in self._listing() if name in _names(saved)) > self._limit_bytes:
                self.forget(saved)  # or it would push out all the others first
            self._trim()

    @contextmanager
    def using(self, saved: Saved | None) -> Iterator[None]:
        """It is not pushed out meanwhile, and counts as new."""
        self._in_use.append(saved)
        try:
            with suppress(OSError):
                if saved:
                    os.utime(saved.file.path)
            yield
        finally:
            self._in_use.remove(saved)

    def forget(self, saved: Saved) -> None:
        with self._lock:
            if saved in self.saved:
                self.saved = [each for each in self.saved if each is not saved]
                self.lose(saved.contents)
                saved.file.removal()

    def lose(self, contents: Contents) -> None:
        with self._lock:
            self.lost.append((contents.salt, contents.history))
            self.evicted_tokens += contents.history.active_tokens

    def close(self) -> None:
        self.pool.shutdown()
        for saved in self.saved if self.is_lasting else ():
            for file in filter(None, (saved.file, saved.contents.origins)):
                file.removal.detach()

    def _not_replaced_by(self, new: Contents, rewinds: bool) -> list[Saved]:
        earlier = [
            each
            for each in self.saved
            if each.contents.leads_to(new.salt, new.history)
            and each.contents.shared_stop(new.salt, new.history) >= each.contents.prompt_stop
            and not each.is_fork
        ]
        useful = [each for each in earlier if not (rewinds and each.contents.floor == new.floor)]
        return [each for each in self.saved if each not in earlier or each in useful[-_KEPT_ANCESTORS[rewinds] :]]

    def _trim(self) -> None:
        """The oldest go first. Files that are in use stay, and so the limit can be passed by those."""
        listing = self._listing()
        working = set(self._files).difference(*map(_names, self.saved))
        for _, name, _ in listing:
            kept_bytes = sum(size for _, each, size in listing if each not in working)
            if kept_bytes <= self._limit_bytes and len(listing) <= _MOST_FILES:
                break
            self._push_out(name)
            listing = self._listing()
        self.size_bytes = sum(size for _, _, size in listing)

    def _push_out(self, name: str) -> None:
        if name.replace(".json", ".slot") not in self._files:  # another server's, or left by a crash
            _remove(self.path / name)
        for saved in self.saved:
            if saved.file.path.name == name and saved not in self._in_use:
                self.forget(saved)

    def _listing(self) -> list[tuple[int, str, int]]:
        """Time, name and size."""
        files = []
        with suppress(OSError), os.scandir(self.path) as listing:
            for file in listing:
                with suppress(FileNotFoundError):
                    if _OURS.fullmatch(file.name) and file.is_file(follow_symlinks=False):
                        files.append((file.stat().st_mtime_ns, file.name, file.stat().st_size))
        return sorted(files)

    def _own(self, name: str, checksum: int | None = None) -> OwnedFile:
        if not _OURS.fullmatch(name):
            raise ValueError(name)
        with self._lock:
            if not (file := self._files.get(name)):
                file = self._files[name] = OwnedFile(self.path / name)
                if checksum is not None:
                    file.checksum.set_result(checksum)
            return file

    def _describe(self, saved: Saved) -> int:
        """The file's checksum. Without its description a file is never used after a restart."""
        checksum, contents = _sealed(saved.file.path), saved.contents
        if self.is_lasting:
            origins, history = contents.origins, contents.history
            fields = [
                checksum,
                origins and [origins.path.name, origins.checksum.result()],
                history.tokens.tolist(),
                [[each.index, each.drop, each.reposition] for each in history.operations],
                *(contents.salt, contents.prompt_stop, contents.checkpoints, contents.runs_on, saved.is_fork),
            ]
            text, path = json.dumps(fields), saved.file.path.with_suffix(".json")
            with suppress(OSError):
                path.touch(0o600)
                path.write_text(json.dumps([zlib.crc32(text.encode()), fields]))
        return checksum

    def _read_description(self, path: Path) -> Saved:
        own_checksum, fields = json.loads(path.read_bytes())
        if own_checksum != zlib.crc32(json.dumps(fields).encode()):
            raise ValueError("it is damaged")
        checksum, origins, tokens, operations, salt, prompt_stop, checkpoints, runs_on, is_fork = fields
        history = History(tokens, [Operation(at, tuple(map(tuple, drop)), moves) for at, drop, moves in operations])
        contents = Contents(salt, history, prompt_stop, tuple(checkpoints), runs_on)
        file = self._own(path.with_suffix(".slot").name, checksum)
        return Saved(file, replace(contents, origins=origins and self._own(*origins)), is_fork)


def _names(saved: Saved) -> list[str]:
    return [file.path.name for file in (saved.file, saved.contents.origins) if file]


def _sealed(path: Path) -> int:
    """Makes it this user's alone, as the folder is, and gives its checksum."""
    path.chmod(0o600)
    return _checksum(path)


def _checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb", buffering=0) as file:
        while part := file.read(1 << 20):
            checksum = zlib.crc32(part, checksum)
    return checksum


def _remove(path: Path) -> None:
    for each in (path.with_suffix(".json"), path.with_suffix(".slot"), path):
        with suppress(OSError):
            each.unlink()
