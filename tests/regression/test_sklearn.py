import joblib
import numpy as np
import pandas as pd
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.utils.estimator_checks import parametrize_with_checks

import dkjax as dk

SMALL = {"hidden": (8,), "radius": 3.0, "steps": 200, "random_state": 0}


@parametrize_with_checks([dk.Regressor(**SMALL)])
def test_scikit_learns_own_checks(estimator, check):
    check(estimator)


def test_frames_pipelines_searches_and_joblib(random, tmp_path):
    frame = pd.DataFrame(random.standard_normal((120, 2)), columns=["a", "b"])
    y, pipeline = frame.a.abs(), make_pipeline(FunctionTransformer(np.negative), dk.Regressor(**SMALL))
    assert cross_val_score(pipeline, frame, y, cv=2).min() > 0.95
    search = GridSearchCV(pipeline, {"regressor__radius": [0.3, 3.0]}, cv=2).fit(frame, y)
    assert search.best_params_ == {"regressor__radius": 3.0}
    joblib.dump(search, tmp_path / "search")
    np.testing.assert_array_equal(joblib.load(tmp_path / "search").predict(frame), search.predict(frame))
