"""Writing files whole or not at all: each is written as a hidden draft beside its place, and then renamed."""

import os
import secrets
import shutil
import sys
import zlib
from contextlib import suppress
from functools import partial
from pathlib import Path

DRAFT_PREFIX = ".dkjax-draft-"


class _DraftDeleted(Exception):
    """Another save to the same path took our draft for an abandoned one."""


def write_atomically(path: Path, content: bytes, *, overwrite: bool) -> None:
    """A file that is replaced keeps its permissions, and a symbolic link keeps pointing at it."""
    write_together({path: content}, overwrite=overwrite)


def write_together(contents: dict[Path, bytes], *, overwrite: bool) -> None:
    """Write all the files or, after an error or a Ctrl-C, none. Give the largest last."""
    files = {destination(path, overwrite=overwrite): content for path, content in contents.items()}
    for path in files:
        path.parent.mkdir(parents=True, exist_ok=True)
        for abandoned in path.parent.glob(f"{_draft_prefix(path)}*"):
            with suppress(OSError):
                abandoned.unlink()
    # A draft left by a kill looks like one in use, so a simultaneous save may delete ours. It does so only once.
    while True:
        with suppress(_DraftDeleted):
            return _write_and_publish(files, overwrite)


def destination(path: Path, *, overwrite: bool) -> Path:
    """The file that writing to `path` creates or replaces, if it may."""
    if path.exists() and not path.is_file():
        raise FileExistsError(f"{path} exists and is not a file")
    if path.exists() and not overwrite:
        raise _already_there(path)
    return Path(os.path.realpath(path))


def _write_and_publish(files: dict[Path, bytes], overwrite: bool) -> None:
    drafts = {path: path.with_name(_draft_prefix(path) + secrets.token_hex(8)) for path in files}
    earlier = {path: path.read_bytes() for path in list(files)[:-1] if path.exists()}  # the last is never undone
    written: dict[Path, os.stat_result] = {}
    try:
        for path, draft in drafts.items():
            written[path] = _write_draft(draft, files[path], path)
        for path, draft in drafts.items():
            _publish(draft, path, overwrite)
    except BaseException:
        published = [path for path in written if path.exists() and os.path.samestat(path.stat(), written[path])]
        if len(published) < len(files):
            _undo(published, earlier)
        raise
    finally:
        for draft in drafts.values():
            draft.unlink(missing_ok=True)


def _undo(published: list[Path], earlier: dict[Path, bytes]) -> None:
    for path in published:
        if path in earlier:
            write_atomically(path, earlier[path], overwrite=True)
        else:
            path.unlink()


def _write_draft(draft: Path, content: bytes, path: Path) -> os.stat_result:
    mode = 0o600 if path.exists() else 0o666  # private until it is given the earlier file's permissions
    with open(draft, "xb", opener=partial(os.open, mode=mode)) as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
        return os.fstat(file.fileno())


def _publish(draft: Path, path: Path, overwrite: bool) -> None:
    try:
        (_replace if overwrite else _create)(draft, path)
    except FileNotFoundError:
        if draft.exists():
            raise
        raise _DraftDeleted from None


def _replace(draft: Path, path: Path) -> None:
    if path.exists():
        with suppress(OSError):  # not every file system has modes, and not every group is ours to give
            shutil.copymode(path, draft)
            if sys.platform != "win32":
                os.chown(draft, -1, path.stat().st_gid)
    draft.replace(path)


def _create(draft: Path, path: Path) -> None:
    """Unlike a rename, a hard link fails if another save has taken the name."""
    try:
        path.hardlink_to(draft)
    except FileExistsError:
        raise _already_there(path) from None
    except OSError:  # FAT and some network drives have no hard links
        draft.stat()  # claim the name only for a draft that is still there
        path.touch(exist_ok=False)
        draft.replace(path)


def _draft_prefix(path: Path) -> str:
    return f"{DRAFT_PREFIX}{zlib.crc32(os.fsencode(path.name)):08x}-"  # the name itself may be too long


def _already_there(path: Path) -> FileExistsError:
    return FileExistsError(f"{path} exists; pass overwrite=True to replace it")
