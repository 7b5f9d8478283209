"""The layer graph: forward, backward and memory."""

from typing import Any

import numpy as np

from ..checking import Rng, exercise, expect, expect_close


def _graph(rng: Rng) -> dict[str, list[str]]:
    """Each layer's parents, in a topological order that the names do not give away."""
    names = rng.permutation(list("abcdefghij")).tolist()
    return {name: [parent for parent in names[:i] if rng.random() < 0.35] for i, name in enumerate(names)}


@exercise(
    "Write visit(layer): unless the layer is in the list already, visit its parents and then append it.",
    "A graph may have several inputs and several outputs, so visit every layer.",
)
def topological_order(answer: Any, rng: Rng) -> None:
    parents = dict(sorted(_graph(rng).items()))
    order = list(answer(parents))
    expect(sorted(order) == list(parents), f"each of {list(parents)} must appear once, got {order}")
    for i, name in enumerate(order):
        expect(
            set(parents[name]) <= set(order[:i]), f"in {order}, {name} does not follow all of {parents[name]}"
        )


@exercise(
    "First find the last step that reads or writes each tensor.",
    "During a step, what it reads and what it writes are both alive.",
)
def peak_bytes(answer: Any, rng: Rng) -> None:
    steps = [(reads, write) for write, reads in _graph(rng).items()]
    nbytes = {write: int(rng.integers(1, 100)) for _, write in steps}
    touched = np.array([[name in (*reads, write) for name in nbytes] for reads, write in steps])
    alive = (touched.cumsum(axis=0) > 0) & (touched[::-1].cumsum(axis=0)[::-1] > 0)
    expected = (alive @ list(nbytes.values())).max()
    expect_close("the peak", answer(steps, nbytes), expected)


@exercise("Try it by hand on a layer with two children.", "Error signals add up at a fork.")
def backpropagate(answer: Any, rng: Rng) -> None:
    slopes = {name: {parent: rng.normal() for parent in own} for name, own in _graph(rng).items()}
    # The sum over paths of every length is I + J + J^2 + ... = (I - J)^-1.
    jacobian = np.array([[own.get(parent, 0) for parent in slopes] for own in slopes.values()])
    expected = np.linalg.inv(np.eye(len(slopes)) - jacobian)[-1]
    signals = answer(slopes)
    expect_close("the list of error signals", [signals[name] for name in slopes], expected)
