"""The caches of plans in memory and of compiled code on disk.

A cache on disk that is missing, read-only, full or corrupt costs a compilation and no more.
"""

import hashlib
import os
import threading
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from eaves.runtime import system
from eaves.runtime.stacks import on_large_stack

Key = TypeVar("Key")
Kept = TypeVar("Kept")

# A thread holds this while it plans and compiles. A fork waits for it, so that no child inherits a half-built kernel.
build_lock = threading.RLock()
system.at_fork(before=build_lock.acquire, after_in_parent=build_lock.release, after_in_child=build_lock.release)

_DIGEST_BYTES = hashlib.sha256().digest_size
# Speech and detection meet thousands of input sizes. A plan takes about 15 KB, and milliseconds to make again.
_MOST_REMEMBERED = 2048


def remember(known: dict[Key, Kept], key: Key, value: Kept) -> Kept:
    """Store a value, in place of the oldest if need be, so that changing shapes do not grow memory."""
    with build_lock:
        while len(known) >= _MOST_REMEMBERED:
            del known[next(iter(known))]
        known[key] = value
    return value


def folder() -> Path | None:
    """Where compiled code is kept, or None if that would be in the home folder and the user has none."""
    import platformdirs

    try:
        chosen = os.environ.get("EAVES_CACHE_DIR") or platformdirs.user_cache_dir("eaves", appauthor=False)
        return Path(chosen).expanduser()
    except RuntimeError:
        return None


def cached(backend: str, key: str, build: Callable[[], bytes]) -> bytes:
    """The code stored under `key`, which must hold everything that the code depends on."""
    root = folder()
    if root is None:
        return on_large_stack(build)
    path = root / backend / hashlib.sha256(key.encode()).hexdigest()
    with suppress(OSError):
        stored = path.read_bytes()
        if stored[:_DIGEST_BYTES] == _checksum(path, stored[_DIGEST_BYTES:]):
            return stored[_DIGEST_BYTES:]
    code = on_large_stack(build)
    draft = path.with_suffix(f".{uuid.uuid4().hex}")
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            draft.write_bytes(_checksum(path, code) + code)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
    return code


def _checksum(path: Path, code: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + code).digest()
