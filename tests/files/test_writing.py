"""A save leaves the earlier file whole, or the new one, and nothing else."""

import errno
import os
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest

from dkjax.files.writing import write_atomically, write_together


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture(params=["hard links", "no hard links"])
def file_system(request, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    if request.param == "no hard links":
        monkeypatch.setattr(os, "link", unsupported)


@pytest.mark.parametrize("name", ["net", "[a]*", "n" * 255], ids=["plain", "wildcards", "longest"])
def test_a_file_is_replaced_only_when_asked(name, tmp_path, file_system):
    write_atomically(tmp_path / name, b"old", overwrite=False)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        write_atomically(tmp_path / name, b"new", overwrite=False)
    assert contents(tmp_path) == {name: b"old"}
    write_atomically(tmp_path / name, b"new", overwrite=True)
    assert contents(tmp_path) == {name: b"new"}


@pytest.mark.parametrize("mode", [0o600, 0o664, 0o444], ids=oct)
def test_the_mode_is_kept_and_the_draft_is_never_more_public(mode, tmp_path, monkeypatch):
    (path := tmp_path / "net").write_bytes(b"old")
    path.chmod(mode)
    drafts = []
    monkeypatch.setattr(os, "fsync", lambda descriptor: drafts.append(stat.S_IMODE(os.fstat(descriptor).st_mode)))
    write_atomically(path, b"new", overwrite=True)
    assert (stat.S_IMODE(path.stat().st_mode), drafts, path.read_bytes()) == (mode, [0o600], b"new")


def test_a_new_file_has_the_usual_mode(tmp_path):
    (tmp_path / "usual").write_bytes(b"")
    write_atomically(tmp_path / "net", b"new", overwrite=True)
    assert (tmp_path / "net").stat().st_mode == (tmp_path / "usual").stat().st_mode


def test_a_symbolic_link_is_written_through(tmp_path):
    (link := tmp_path / "latest").symlink_to("runs/net")
    for content, overwrite in [(b"first", False), (b"second", True)]:
        write_atomically(link, content, overwrite=overwrite)
        assert link.is_symlink()
        assert contents(tmp_path / "runs") == {"net": content}


@pytest.mark.parametrize("make", [os.mkdir, os.mkfifo])
def test_only_a_file_is_ever_replaced(make, tmp_path):
    make(tmp_path / "net")
    with pytest.raises(FileExistsError, match="is not a file"):
        write_atomically(tmp_path / "net", b"new", overwrite=True)


@pytest.mark.parametrize(("overwrite", "successes"), [(False, 1), (True, 4)])
def test_simultaneous_saves_to_one_new_path(overwrite, successes, tmp_path, monkeypatch, file_system):
    all_drafted, waited = Barrier(4, timeout=60), []

    def wait_once(descriptor):
        if len(waited) < 4:
            waited.append(descriptor)
            all_drafted.wait()

    monkeypatch.setattr(os, "fsync", wait_once)
    with ThreadPoolExecutor(4) as pool:
        payloads = [bytes([number]) * 9999 for number in range(4)]
        saves = {p: pool.submit(write_atomically, tmp_path / "net", p, overwrite=overwrite) for p in payloads}
    saved = [payload for payload, save in saves.items() if save.exception() is None]
    assert len(saved) == successes
    assert all(isinstance(save.exception(), FileExistsError | None) for save in saves.values())
    assert contents(tmp_path) in [{"net": payload} for payload in saved]


def test_the_drafts_of_killed_saves_do_not_pile_up(tmp_path):
    (path := tmp_path / "net").write_bytes(b"old")
    killed = (
        "import os, pathlib, sys; from dkjax.files.writing import write_atomically;"
        "os.fsync = lambda _: os._exit(9); write_atomically(pathlib.Path(sys.argv[1]), b'lost', overwrite=True)"
    )
    for _ in range(3):
        assert subprocess.run([sys.executable, "-c", killed, path], check=False).returncode == 9
    assert (sorted(contents(tmp_path).values()), path.read_bytes()) == ([b"lost", b"old"], b"old")
    write_atomically(path, b"new", overwrite=True)
    assert contents(tmp_path) == {"net": b"new"}


@pytest.mark.parametrize("earlier", [{}, {"report": b"old report", "model": b"old model"}], ids=["new", "replaced"])
@pytest.mark.parametrize("failure", [KeyboardInterrupt, OSError])
@pytest.mark.parametrize("moment", range(8))
def test_files_written_together_are_all_old_or_all_new(earlier, failure, moment, tmp_path, monkeypatch):
    """The eight moments lie before and after each file is flushed, and before and after each is renamed."""
    earlier, new = earlier | {"notes": b"mine"}, {"report": b"new report", "model": b"new model"}
    for name, content in earlier.items():
        (tmp_path / name).write_bytes(content)
    moments = iter(range(99))

    def failing(function):
        def call(*arguments):
            if next(moments) == moment:
                raise failure
            function(*arguments)
            if next(moments) == moment:
                raise failure

        return call

    monkeypatch.setattr(os, "fsync", failing(os.fsync))
    monkeypatch.setattr(os, "replace", failing(os.replace))
    with pytest.raises(failure):
        write_together({tmp_path / name: content for name, content in new.items()}, overwrite=True)
    assert contents(tmp_path) == (earlier | new if moment == 7 else earlier)
