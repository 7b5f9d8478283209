"""Real images. Each loader returns (training, held-out), with "image" in [0, 1] and "label"."""

import numpy as np

from .blueprint import Data


def digits(seed: int = 0) -> tuple[Data, Data]:
    """The 1,797 handwritten 8x8 digits that come with scikit-learn, shuffled, with 360 held out."""
    from sklearn.datasets import load_digits

    pixels, labels = load_digits(return_X_y=True)
    images = (pixels / 16).astype(np.float32).reshape(-1, 1, 8, 8)
    order = np.random.default_rng(seed).permutation(len(labels))
    held_out, training = ({"image": images[part], "label": labels[part]} for part in np.split(order, [360]))
    return training, held_out
