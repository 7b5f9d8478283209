"""Tensor parallelism: which letter of each op the axis "tensor" cuts. It follows from the declared axes.

    an op whose inputs are all cut along a feature that it can split    keeps that cut: Gelu, attention
        and if it sums over that feature, gives partial sums            row-parallel
    any other product with a weight                                     cuts its outputs: column-parallel
    a look-up                                                           cuts the vocabulary
    the rest                                                            is split by position: norms, sums

So column and row alternate, and all that lies between them needs no communication.
"""

from collections.abc import Collection, Mapping, Sequence
from math import gcd
from typing import NamedTuple

from .. import ops
from ..layers import Node, Tensor
from ..ops.axes import Axes


class Features(NamedTuple):
    """The letter that is cut. It is dealt out in ``grain`` indices at a time, so that heads stay whole."""

    letter: str
    grain: int = 1


def splittable(node: Node) -> set[str]:
    """With the letters that only the rules in ``vocabulary`` can split."""
    axes: Axes = node.axes  # type: ignore[assignment]
    return set(axes.sizes) if type(node.op) in (ops.Embedding, ops.SoftmaxCrossEntropy) else axes.splittable


def cut_features(
    nodes: Sequence[Node],
    layers: Sequence[str | None],
    data: Collection[Tensor],
    same: Mapping[Tensor, Tensor] = {},
) -> dict[Node, Features]:
    """For those of ``nodes`` that are not split by position.

    ``layers`` has each node's, or None if its grid has no axis "tensor". ``data`` are the inputs of the
    network. ``same`` has the tensors that stand for others.
    """
    data, letters = set(data), dict[Node, str]()
    axis_of: dict[Tensor, int] = {}
    for node, layer in zip(nodes, layers):
        inputs = {i: same.get(x, x) for i, x in enumerate(node.inputs) if same.get(x, x) in data}
        data.update(node.outputs if inputs else ())
        if layer is not None and inputs and (axes := node.axes):
            arriving = {i: axis_of.get(x) for i, x in inputs.items()}
            if letter := _followed(node, axes, arriving) or _begun(node, axes, arriving):
                letters[node] = letter
                pairs = zip(node.outputs, axes.outputs)
                axis_of |= {y: own.along.index(letter) for y, own in pairs if letter in own.along}

    # What no data leads to, such as a dropout mask, is made where it is wanted.
    for node, layer in zip(reversed(nodes), reversed(layers)):
        if layer is not None and (axes := node.axes):
            y = node.outputs[0]
            if y not in data and y in axis_of and (wanted := axes.outputs[0].along[axis_of[y]]) in axes.plain:
                letters[node] = wanted
            for x, own in zip(node.inputs, axes.inputs):
                if x and letters.get(node) in own.along:
                    axis_of.setdefault(same.get(x, x), own.along.index(letters[node]))

    sizes = {node: node.axes.sizes[letter] for node, letter in letters.items()}  # type: ignore[union-attr]
    pieces: dict[str | None, int] = {}
    for node, layer in zip(nodes, layers):
        pieces[layer] = gcd(pieces.get(layer, 0), sizes.get(node, 0))
    return {
        n: Features(letters[n], sizes[n] // pieces[x] or 1) for n, x in zip(nodes, layers) if sizes.get(n)
    }


def _followed(node: Node, axes: Axes, arriving: Mapping[int, int | None]) -> str | None:
    """The letter along which the inputs are cut already. ``arriving`` has that axis, by position."""
    cut = {i: axes.inputs[i].along[axis] for i, axis in arriving.items() if axis is not None}
    letter = next(iter(cut.values()), None)
    alike = all(cut.get(i) == letter for i in arriving if letter in axes.inputs[i].letters)
    fixed = {*axes.windowed, *(axes.signature.offsets or ()), *axes.signature.halo}
    return letter if alike and letter in splittable(node) - fixed else None


def _begun(node: Node, axes: Axes, arriving: Collection[int]) -> str | None:
    """The letter of a weight's rows: a product's outputs, or a table's entries."""
    if type(node.op) is ops.Embedding:
        return None if 1 in arriving else axes.inputs[1].along[0]
    weights = [axes.inputs[i] for i in axes.factors if i not in arriving]
    own = [x for w in weights for x in w.along if x in axes.outputs[0].along[1:] and x in axes.plain]
    return next((x for x in own if all(x not in axes.inputs[i].letters for i in arriving)), None)
