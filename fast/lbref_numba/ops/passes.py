"""The three passes of a layer that is linear in both its input and its weights.

    y = W x        dx = W^T dy        dW = dy x^T

The first two apply the weights to a tensor, and each is a ``Product``. The third is a ``WeightGradient``.
An algorithm implements all three, and a kernel picks the best for each. A constructor plans, and ``bind``
returns the calls.
"""

from collections.abc import Hashable

from lbref.backend import Call, Spec
from lbref.ops import Array


class Pass:
    name: str
    scratch: Spec
    #: The most that the algorithm adds to the rounding error, as a share of the result's largest entry.
    error_bound = 0.0


class Product(Pass):
    #: The buffer that ``pack`` fills and ``bind`` reads. None if ``bind`` reads the weights as they are.
    packed: Spec | None = None
    #: Products with equal keys pack the same weights into the same bytes.
    key: Hashable = None
    #: Whether ``bind`` takes the target as an addend, even if the epilogue did not ask for one.
    accumulates = True

    def pack(self, packed: Array, weights: Array) -> list[Call]:
        raise NotImplementedError

    def bind(
        self,
        source: Array,
        weights: Array,
        target: Array,
        bias: Array | None,
        addend: Array | None,
        scratch: Array,
    ) -> list[Call]:
        raise NotImplementedError


class WeightGradient(Pass):
    #: Whether ``bind`` takes ``add=True``, to add to what ``dweights`` holds.
    accumulates = False

    def bind(self, x: Array, dy: Array, dweights: Array, scratch: Array) -> list[Call]:
        raise NotImplementedError
