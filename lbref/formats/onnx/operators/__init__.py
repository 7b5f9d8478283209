"""A file for each family of operators, with its readers and its writers.

A reader takes a ``Node`` and returns its outputs. A writer takes the ``Builder`` and the parents' tensors,
and adds the layer's nodes, in inference mode. ONNX's axes count the batch; a layer's do not.
"""

from . import (
    arithmetic,
    attention,
    entrywise,
    indexing,
    linear,
    losses,
    normalization,
    random,
    recurrent,
    reductions,
    resampling,
    shapes,
    windows,
)

FAMILIES = arithmetic, attention, entrywise, indexing, linear, losses, normalization
FAMILIES += random, recurrent, reductions, resampling, shapes, windows  # type: ignore[assignment]
#: By ONNX's name for the operator.
READERS = {name: reader for family in FAMILIES for name, reader in family.READERS.items()}
#: By the class of the layer's one op, or else by the layer's own.
WRITERS = {kind: writer for family in FAMILIES for kind, writer in family.WRITERS.items()}
