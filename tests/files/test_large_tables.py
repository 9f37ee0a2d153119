"""Files past a limit."""

import numpy as np
import pandas as pd
import pytest

from dkjax.files.tables import ReadOptions, read_training_table

X = np.random.default_rng(0).standard_normal((64, 3)).astype("f")


@pytest.mark.parametrize("suffix", [".csv", ".parquet"])
def test_a_file_past_a_limit_is_refused(suffix, tmp_path, monkeypatch):
    table, path = pd.DataFrame(X, columns=list("abc")), tmp_path / f"table{suffix}"
    (table.to_csv if suffix == ".csv" else table.to_parquet)(path, index=False)
    monkeypatch.setattr("dkjax.regression.encoding.MAX_CELLS", X.size)
    assert read_training_table(path, "c", ReadOptions()).rows_read == 64
    monkeypatch.setattr("dkjax.regression.encoding.MAX_CELLS", X.size - 1)
    with pytest.raises(ValueError, match="64 rows of 3 values are past the limit"):
        read_training_table(path, "c", ReadOptions())
    monkeypatch.setattr("dkjax.files.delimited.MAX_BYTES", 10)
    with pytest.raises(ValueError, match="Split it" if suffix == ".csv" else "cells"):
        read_training_table(path, "c", ReadOptions())
