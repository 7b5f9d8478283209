"""A file for each family of LBANN's layers: their fields (see ``schema``), readers and writers.

A reader takes the layer's own message, the keywords that all layers have, and the parents. It applies LBANN's
defaults, for which 0 stands in a message, and may build several layers, of which the last gets the name.
A writer takes the file, our layer and its parents' names. It adds layers of LBANN's and returns the last's
name, or it returns other layers of ours that compute the same, which are then written in turn.
"""

from . import (
    attention,
    entrywise,
    indexing,
    learning,
    losses,
    norms,
    operators,
    random,
    reductions,
    resampling,
    shapes,
    windows,
)

FAMILIES = (
    attention,
    entrywise,
    indexing,
    learning,
    losses,
    norms,
    operators,
    random,
    reductions,
    resampling,
    shapes,
    windows,
)
#: By LBANN's name for the type of layer, or for the operator.
READERS = {kind: reader for family in FAMILIES for kind, reader in family.READERS.items()}
FIELDS = {kind: family.FIELDS.get(kind, {}) for family in FAMILIES for kind in family.READERS}
WRITERS = {kind: writer for family in FAMILIES for kind, writer in family.WRITERS.items()}
