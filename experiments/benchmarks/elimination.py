"""Plain backward elimination (structured optimal brain surgeon), the peer of dkjax's unit selector."""

import numpy as np

FLUSH = 64  # downdates that are applied together


def eliminated(gram, cross, width):
    """The `width` features that are left when the one that costs least after a refit goes, one at a time."""
    left, inverse = np.arange(len(gram)), np.linalg.inv(gram)
    weight = inverse @ cross
    while len(left) > width:
        count = min(FLUSH, len(left) - width)
        u, v = np.zeros((count, len(left))), np.zeros((count, weight.shape[1]))
        diagonal, energy, stays = np.diag(inverse).copy(), np.sum(weight**2, axis=1), np.ones(len(left), bool)
        for done in range(count):
            gone = np.argmin(np.divide(energy, diagonal, out=np.full(len(left), np.inf), where=stays))
            column, row = inverse[gone] - u[:, gone] @ u, weight[gone] - u[:, gone] @ v
            column, row = column / np.sqrt(column[gone]), row / np.sqrt(column[gone])
            energy += column * (column * (row @ row) - 2 * (weight @ row - u.T @ (v @ row)))
            diagonal -= column**2
            u[done], v[done], stays[gone] = column, row, False
        left, inverse, weight = left[stays], (inverse - u.T @ u)[np.ix_(stays, stays)], (weight - u.T @ v)[stays]
    return left
