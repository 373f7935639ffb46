"""Machine code kept on disk between processes.

An entry is a checksum followed by the code, in a file named after its key. What is loaded gets
run, so nobody but the user may have been able to write it. No failure here is an error, since the
kernel can always be compiled.
"""

import hashlib
import os
import re
import stat
import tempfile
from contextlib import suppress
from pathlib import Path

import platformdirs

MOST_BYTES = 64 << 20
# The folder may hold other things. A longer name is an entry whose writer has not finished.
_OURS = re.compile(r"nthgrad-[0-9a-f]{64}\.kernel(\.\w+\.part)?")


def key_for(*parts: object) -> str:
    """Name the entry that depends on `parts`, which must be literals."""
    return f"nthgrad-{hashlib.sha256(ascii(parts).encode()).hexdigest()}.kernel"


def load(key: str) -> bytes | None:
    """Return the code stored under `key`, if it is intact and only the user could write it."""
    with suppress(OSError):
        path = _folder() / key
        with open(path, "rb", opener=_open_plainly) as file:
            # Asking the open file leaves no time to swap it.
            status = os.fstat(file.fileno())
            if not (stat.S_ISREG(status.st_mode) and _is_private(status)):
                return None
            checksum, code = file.read(hashlib.sha256().digest_size), file.read(MOST_BYTES)
        if checksum == _checksum(key, code):
            with suppress(OSError):  # A read-only folder still serves.
                os.utime(path)
            return code
    return None


def store(key: str, code: bytes) -> None:
    """Keep `code` under `key`. Other processes see the whole entry or none of it."""
    with suppress(OSError):
        folder = _folder()
        folder.mkdir(0o700, parents=True, exist_ok=True)
        descriptor, part = tempfile.mkstemp(".part", f"{key}.", folder)
        try:
            with open(descriptor, "wb") as file:
                file.write(_checksum(key, code) + code)
            os.replace(part, folder / key)
        finally:
            Path(part).unlink(missing_ok=True)
        _trim(folder)


def describe() -> str:
    """Say where the cache is and how full, or why there is none."""
    try:
        folder = _folder()
        entries = _entries(folder) if folder.exists() else []
    except OSError as error:
        return f"off ({error})"
    size = sum(size for _, size, _ in entries)
    nearest = next(path for path in (folder, *folder.parents) if path.exists())
    remark = "" if os.access(nearest, os.W_OK) else ", cannot be written"
    usage = f"{size / 2**20:.1f} of {MOST_BYTES / 2**20:.0f} MiB"
    return f"{folder} (kernels: {len(entries)}, {usage}{remark})"


def _folder() -> Path:
    """Return the cache's folder, which may not exist yet, or raise the reason not to use it."""
    chosen = os.environ.get("NTHGRAD_CACHE")
    if chosen == "":
        raise OSError("NTHGRAD_CACHE is empty")
    if os.name != "posix":
        raise OSError("who may write a file cannot be checked on this platform")
    try:
        folder = Path(chosen or platformdirs.user_cache_dir("nthgrad")).expanduser().absolute()
    except RuntimeError as error:  # The user has no home, as in some containers.
        raise OSError("there is no home folder; set NTHGRAD_CACHE") from error
    with suppress(FileNotFoundError):
        if not _is_private(folder.stat()):
            raise PermissionError(f"another user owns or can write {folder}")
    return folder


def _is_private(status: os.stat_result) -> bool:
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _open_plainly(path: str, flags: int) -> int:
    """Neither follow a link nor wait for a pipe."""
    return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK)


def _checksum(key: str, code: bytes) -> bytes:
    # With the key in it, an entry under another's name counts as damaged.
    return hashlib.sha256(key.encode() + code).digest()


def _entries(folder: Path) -> list[tuple[int, int, str]]:
    """Return each entry's time of last use, size and path, the latest first."""
    found = []
    with os.scandir(folder) as files:
        for file in files:
            if _OURS.fullmatch(file.name):
                with suppress(FileNotFoundError):  # Another process has just removed it.
                    status = file.stat(follow_symlinks=False)
                    if stat.S_ISREG(status.st_mode) and status.st_uid == os.geteuid():
                        found.append((status.st_mtime_ns, status.st_size, file.path))
    return sorted(found, reverse=True)


def _trim(folder: Path) -> None:
    total = 0
    for _, size, path in _entries(folder):
        total += size
        if total > MOST_BYTES:
            Path(path).unlink(missing_ok=True)
