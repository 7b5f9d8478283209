import numpy as np


def round_to_bfloat16(x):
    bits = x.view(np.uint32)
    odd = (bits >> 16) & 1
    return ((bits + 0x7FFF + odd) & 0xFFFF0000).view(np.float32)


def round_at_random(x, rng):
    return np.floor(x + rng.random(x.shape))


def coded_product(codes, shift, weights):
    # In uint8, a code below the shift wrapped round to a large positive number.
    return (codes.astype(np.int32) - shift) @ weights.T.astype(np.int32)
