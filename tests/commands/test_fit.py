"""What `dkjax fit --overwrite` leaves in its folder. A saved model stands in for the training."""

import os
import signal

import pytest

import dkjax as dk
from dkjax.commands import fit
from dkjax.files.options import ReadOptions
from tests.files.test_releases import SAVED

EARLIER = {"model.safetensors": b"old model", "report.html": b"old report"}
USERS = {"notes.txt": b"mine", "checkpoints/epoch1.chains": b"mine too"}


@pytest.fixture
def out(tmp_path, monkeypatch):
    (tmp_path / "checkpoints").mkdir()
    for name, content in (EARLIER | USERS).items():
        (tmp_path / name).write_bytes(content)
    monkeypatch.setattr(fit, "read_training_table", lambda *_: None)
    monkeypatch.setattr(fit, "fitted", lambda *_: (dk.load(SAVED / "v1" / "regressor_erm.safetensors"), {}))
    monkeypatch.setattr(fit, "report", lambda *_: "new report")
    return tmp_path


def overwrite(out):
    fit.fit_table(out / "table.csv", "y", ReadOptions(), out, "erm", 0, overwrite=True, as_json=True)


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_both_files_are_replaced_and_nothing_else(out):
    overwrite(out)
    assert dk.load(out / "model.safetensors").n_features_in_ == 2
    assert contents(out) | {"model.safetensors": b""} == USERS | {
        "report.html": b"new report",
        "model.safetensors": b"",
    }


@pytest.mark.parametrize(("owner", "step", "call"), [(fit, "report", 0), (os, "fsync", 1), (os, "replace", 1)])
def test_ctrl_c_leaves_both_files_old(owner, step, call, out, monkeypatch):
    function, calls = getattr(owner, step), iter(range(9))

    def interrupted(*arguments):
        if next(calls) == call:
            raise KeyboardInterrupt
        return function(*arguments)

    monkeypatch.setattr(owner, step, interrupted)
    with pytest.raises(KeyboardInterrupt):
        overwrite(out)
    assert contents(out) == EARLIER | USERS


def test_a_kill_between_the_renames_leaves_both_files_old(out, monkeypatch):
    replace, calls = os.replace, iter(range(9))

    def killed(*arguments):
        if next(calls) == 1:
            signal.raise_signal(signal.SIGTERM)
        replace(*arguments)

    monkeypatch.setattr(os, "replace", killed)
    with pytest.raises(KeyboardInterrupt):
        overwrite(out)
    assert contents(out) == EARLIER | USERS
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def test_a_place_that_cannot_be_written_is_refused_before_training(out, monkeypatch):
    monkeypatch.delattr(fit, "fitted")
    with pytest.raises(NotADirectoryError, match="--out needs a folder"):
        overwrite(out / "notes.txt" / "run")
    (out / "report.html").unlink()
    (out / "report.html").mkdir()
    with pytest.raises(FileExistsError, match="is not a file"):
        overwrite(out)
