"""`dkjax demo`: the main job on a real table that needs no download."""

import pandas as pd
from sklearn.datasets import load_diabetes

from dkjax.commands.fit import Method, fitted
from dkjax.display.summary import in_words
from dkjax.files.tables import TrainingTable


def run_demo(method: Method, seed: int) -> None:
    print("Diabetes progression after one year (Efron, Hastie, Johnstone and Tibshirani, 2004).\n", flush=True)
    features, target = load_diabetes(return_X_y=True, as_frame=True, scaled=False)
    table = TrainingTable(pd.DataFrame(features), pd.Series(target, name="progression"), len(target), 0, {})
    regressor, found = fitted(table, method, seed)
    print(in_words(found, regressor))
    print("\nFor your own table: dkjax fit TABLE --target COLUMN --out DIR")
