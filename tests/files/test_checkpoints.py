import numpy as np
import pytest

import dkjax as dk
from dkjax.files.writing import DRAFT_PREFIX
from dkjax.posterior.chains import digest

RUN = digest(0)
STATE = [np.arange(600.0).reshape(20, 30).T, np.array(7, np.uint32), np.zeros((2, 0), bool)]


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: content[:-100],
        lambda content: b"",
        lambda content: content[:999] + bytes(64) + content[1063:],
    ],
    ids=["truncated", "empty", "zeroed"],
)
def test_a_damaged_checkpoint_says_so_and_what_to_do(damage, tmp_path):
    checkpoints = dk.Checkpoints(tmp_path)
    checkpoints.write(RUN, STATE)
    for read, written in zip(checkpoints.read(RUN), STATE, strict=True):
        np.testing.assert_array_equal(read, written, strict=True)
    (path,) = tmp_path.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ValueError, match=f"{path.name} is damaged; delete it"):
        checkpoints.read(RUN)


def test_clearing_deletes_checkpoints_and_their_drafts_alone(tmp_path):
    (folder := tmp_path / "checkpoints").mkdir()
    checkpoints = dk.Checkpoints(folder)
    checkpoints.clear()
    for name in ("my.chains", f"{DRAFT_PREFIX}0"):
        (folder / name).touch()
    checkpoints.write(RUN, STATE)
    checkpoints.clear()
    assert [path.name for path in folder.iterdir()] == ["my.chains"]
    (folder / "my.chains").unlink()
    checkpoints.write(RUN, STATE)
    checkpoints.clear()
    assert not folder.exists()
