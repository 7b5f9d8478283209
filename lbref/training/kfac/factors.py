"""A block's Fisher matrix as a Kronecker product, and its damped inverse.

With g a sample's own gradient, the (empirical) Fisher matrix is the mean of g g^T. Taking the uses of a
matrix to be uncorrelated, and their inputs to be independent of their errors, it is G (x) A, where

    A = the mean of a a^T over the uses,    G = N times the sum of e e^T over the uses,

since each e holds the 1 / N of the objective. Then (G (x) A)^-1 dW = G^-1 dW A^-1: two small inverses.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from ...ops import Array
from ...parallel import Communicator
from .blocks import Keys, Uses

#: A factor counts as singular if a pivot is below this share of its diagonal entry: what rounding leaves.
SMALLEST_PIVOT = 1e-12


class Factors(NamedTuple):
    """A: (groups or 1, columns, columns).  G: (groups, rows, rows)."""

    A: Array
    G: Array


def batch_factors(
    uses: Iterable[tuple[Keys, Uses]], samples: int, comm: Communicator | None
) -> dict[Keys, Factors]:
    """The factors of one batch of ``samples``, in float64, from the uses on all ranks."""
    sums: dict[tuple[Keys, str], Array] = {}
    for keys, (a, e) in uses:
        for name, term in (("count", np.array(a.shape[1])), ("aa", a.mT @ a), ("ee", e.mT @ e)):
            sums[keys, name] = sums.get((keys, name), 0) + term.astype(np.float64)
    if comm:
        sums = _summed_over_ranks(sums, comm)
    return {
        keys: Factors(sums[keys, "aa"] / max(float(count), 1), samples * sums[keys, "ee"])
        for (keys, name), count in sums.items()
        if name == "count"
    }


def _summed_over_ranks(
    sums: Mapping[tuple[Keys, str], Array], comm: Communicator
) -> dict[tuple[Keys, str], Array]:
    # A rank with no samples made no uses, and has to be told the shapes.
    told = comm.share({name: x.shape for name, x in sums.items()})
    shapes = {name: shape for part in told for name, shape in part.items()}
    return {name: comm.allreduce(sums.get(name, np.zeros(shape))) for name, shape in shapes.items()}


def damped_inverses(factors: Factors, damping: float) -> Factors:
    """The inverses of A + pi sqrt(damping) I and of G + sqrt(damping) / pi I, or NaN for a singular one.

    Their product is close to G (x) A + damping I if pi^2 is the ratio of the mean eigenvalues of A and G.
    """
    mean_a, mean_g = (max(np.einsum("gii->gi", factor).mean(), 1e-30) for factor in factors)
    pi = np.sqrt(mean_a / mean_g)
    return Factors(_inverse(factors.A, np.sqrt(damping) * pi), _inverse(factors.G, np.sqrt(damping) / pi))


def _inverse(factor: Array, shift: float) -> Array:
    damped = factor + shift * np.eye(factor.shape[-1])
    for group in damped:
        root, failed = lapack.dpotrf(group, lower=True)  # Cholesky's: group = root @ root.T
        if failed or not (root.diagonal() ** 2 > SMALLEST_PIVOT * group.diagonal()).all():
            return np.full_like(factor, np.nan)
        lower = lapack.dpotri(root, lower=True, overwrite_c=True)[0]
        group[...] = lower + lower.T
        np.fill_diagonal(group, lower.diagonal())
    return damped


def owners(factors: Mapping[Keys, Factors], ranks: int) -> dict[Keys, int]:
    """Who inverts each block. The dearest goes first, each to the rank that has least to do so far."""
    costs = {keys: sum(factor.size * factor.shape[-1] for factor in pair) for keys, pair in factors.items()}
    loads, chosen = np.zeros(ranks), {}
    for keys in sorted(costs, key=lambda keys: -costs[keys]):
        chosen[keys] = int(loads.argmin())
        loads[chosen[keys]] += costs[keys]
    return chosen


def shared_inverses(
    factors: Mapping[Keys, Factors], damping: float, comm: Communicator | None
) -> dict[Keys, Factors]:
    """Every block's inverses on every rank, each computed by only one."""
    owner = owners(factors, comm.size if comm else 1)
    mine = {
        keys: damped_inverses(factors[keys], damping)
        for keys in factors
        if not comm or owner[keys] == comm.rank
    }
    if not comm:
        return mine
    return {
        keys: Factors(*[comm.bcast(x, owner[keys]) for x in mine.get(keys, factors[keys])])
        for keys in factors
    }


def precondition(inverses: Factors, gradients: list[Array]) -> list[Array]:
    """G^-1 [dW | db] A^-1, cut into the shapes of the gradients again."""
    parts = [gradient.reshape(len(gradient), -1) for gradient in gradients]
    matrix = np.concatenate(parts, axis=1)
    result = inverses.G @ matrix.reshape(*inverses.G.shape[:2], -1) @ inverses.A
    result, columns = result.reshape(matrix.shape), parts[0].shape[1]
    pieces = result[:, :columns], result[:, columns:]
    return [piece.reshape(gradient.shape) for piece, gradient in zip(pieces, gradients)]
