"""The twins, in files named like those of ``lbref.ops``. Importing a file registers its twins."""

from . import (  # noqa: F401
    activations,
    array_code,
    attention,
    batch_norm,
    convolution,
    dropout,
    formulas,
    group_norm,
    indexing,
    layer_norm,
    linear,
    losses,
    normalization,
    pooling,
    recurrent,
    reductions,
    response_norm,
    scale_bias,
    updates,
)
