"""Real images. Each loader returns (training, held-out), with "image" in [0, 1] and "label"."""

import gzip
import struct
import zlib
from math import prod
from os import PathLike
from pathlib import Path

import numpy as np

from ..ops import Array, Shape
from ..ops.base import require
from .blueprint import Data

DEBIAN_FOLDER = Path("/usr/share/datasets/fashion-mnist")
#: The address and checksums that Zalando Research publishes.
FASHION_URL = "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/"
FASHION_FILES = {
    "train-images-idx3-ubyte.gz": "md5:8d4fb7e6c68d591d4c3dfef9ec88bf0d",
    "train-labels-idx1-ubyte.gz": "md5:25c81989df183df01b3e8a0aad5dffbe",
    "t10k-images-idx3-ubyte.gz": "md5:bef4ecab320f06d8554ea6380940ec79",
    "t10k-labels-idx1-ubyte.gz": "md5:bb300cfdad3c16e7a12a480ee83cd310",
}
FASHION_CLASSES = ("top", "trouser", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "boot")
MOST_SAMPLES = 1_000_000


def digits(seed: int = 0) -> tuple[Data, Data]:
    """The 1,797 handwritten 8x8 digits that come with scikit-learn, shuffled, with 360 held out."""
    from sklearn.datasets import load_digits

    pixels, labels = load_digits(return_X_y=True)
    images = (pixels / 16).astype(np.float32).reshape(-1, 1, 8, 8)
    order = np.random.default_rng(seed).permutation(len(labels))
    held_out, training = ({"image": images[part], "label": labels[part]} for part in np.split(order, [360]))
    return training, held_out


def fashion_mnist(folder: str | PathLike[str] | None = None, url: str = FASHION_URL) -> tuple[Data, Data]:
    """Zalando's 60,000 + 10,000 grey 28x28 pictures of clothes.

    ``folder`` holds the four IDX files, gzipped or not; MNIST's own will do too. Without it they come from
    Debian's ``dataset-fashion-mnist`` if that is installed, and else once from ``url`` into the user's cache.
    """
    if folder is None:
        folder = DEBIAN_FOLDER if DEBIAN_FOLDER.is_dir() else _download(url)
    paths = [Path(folder, name).expanduser() for name in FASHION_FILES]
    return _pictures(*paths[:2]), _pictures(*paths[2:])


def _download(url: str) -> Path:
    import pooch

    cache = pooch.os_cache("lbref") / "fashion-mnist"
    try:
        for name, checksum in FASHION_FILES.items():
            pooch.retrieve(f"{url.rstrip('/')}/{name}", checksum, name, cache)
    except OSError as error:
        advice = "pass a folder that holds the files, or run: apt install dataset-fashion-mnist"
        raise OSError(f"could not download Fashion-MNIST ({error}); {advice}") from error
    return cache


def _pictures(image_path: Path, label_path: Path) -> Data:
    images, labels = _read_idx(image_path, (28, 28)), _read_idx(label_path, ())
    require(len(images) == len(labels), f"{label_path} has {len(labels)} labels for {len(images)} images")
    return {"image": images[:, None] / np.float32(255), "label": labels.astype(np.int64)}


def _read_idx(path: Path, dims: Shape) -> Array:
    """An IDX file of bytes: 0, 0, 8, the number of axes, the size of each (big-endian), then the entries."""
    header = struct.Struct(f">4s{1 + len(dims)}I")
    unzipped = path.with_suffix("")
    try:
        with unzipped.open("rb") if unzipped.is_file() else gzip.open(path) as file:
            magic, count, *found = header.unpack(file.read(header.size))
            require(magic == bytes([0, 0, 8, 1 + len(dims)]), "it has another header")
            require(tuple(found) == dims, f"its samples have dims {tuple(found)}, not {dims}")
            require(count <= MOST_SAMPLES, f"it has {count:,} samples, and the limit is {MOST_SAMPLES:,}")
            entries = file.read(count * prod(dims) + 1)
            require(len(entries) == count * prod(dims), f"its size does not fit its {count:,} samples")
    except (ValueError, EOFError, struct.error, zlib.error, gzip.BadGzipFile) as error:
        raise ValueError(f"{path.name} in {path.parent} is not a whole MNIST file: {error}") from error
    return np.frombuffer(entries, np.uint8).reshape(count, *dims)
