"""Recognising the kind of model that a user has brought."""

from typing import Any

from dkjax.models.plain import from_network
from dkjax.models.protocol import Model
from dkjax.network.layers import Network
from dkjax.network.rows import require_finite
from dkjax.workflows.rows import Rows


def adapt(model: Any, rows: Rows) -> Model:
    if not isinstance(model, Network):
        raise TypeError(f"expected a dkjax Network, not {type(model).__name__}")
    adapted = from_network(model)
    if not adapted.layers:
        raise ValueError("the model has no hidden layer that dkjax recognises")
    for name, values in adapted.params.items():
        require_finite(f"the model's {name}", values)
    return adapted
