"""The self-contained page that `dkjax fit` writes."""

import base64
import io
from collections.abc import Callable, Mapping

from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.figure import Figure

from dkjax.display import plots
from dkjax.display.summary import column_in_words
from dkjax.regression.regressor import Regressor


def report(reported: Mapping[str, object], regressor: Regressor) -> str:
    templates = Environment(loader=PackageLoader("dkjax.display", "."), autoescape=True, undefined=StrictUndefined)
    templates.filters |= {"number": _number, "count": "{:,}".format, "in_words": column_in_words}
    pictures = {
        "predicted": _picture(plots.predicted, regressor),
        "calibration": _picture(plots.calibration, regressor),
        "spectrum": _picture(plots.spectrum, regressor.sizing_.analysis),
        "dof": _picture(plots.dof, regressor.sizing_.analysis),
    }
    return templates.get_template("report.html").render(reported, pictures=pictures)


def _number(value: float) -> str:
    """Three significant digits, without an exponent at everyday sizes."""
    return f"{value:,.0f}" if 1e3 <= abs(value) < 1e12 else f"{value:.3g}"


def _picture(plot: Callable[..., object], result: object) -> str:
    figure, buffer = Figure(figsize=(4.6, 3.5), layout="constrained"), io.BytesIO()
    plot(result, figure.add_subplot())
    figure.savefig(buffer, format="png", dpi=160)
    return "data:image/png;base64," + base64.b64encode(buffer.getvalue()).decode()
