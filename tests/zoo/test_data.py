import functools
import gzip
import hashlib
import http.server
import struct
import threading

import numpy as np
import pytest

from lbref import zoo
from lbref.zoo import images


def test_digits_are_split_without_overlap():
    training, held_out = zoo.digits()
    assert training["image"].shape == (1437, 1, 8, 8) and held_out["label"].shape == (360,)
    assert training["image"].dtype == np.float32 and training["image"].max() == 1
    assert not {x.tobytes() for x in training["image"]} & {x.tobytes() for x in held_out["image"]}
    assert set(held_out["label"]) == set(range(10))


@pytest.mark.parametrize("dims", [(1, 20, 24), (2, 9, 10, 11)])
def test_balls_are_bright_where_they_are_labelled(dims):
    data = zoo.balls(5, dims, noise=0.1)
    assert data["image"].shape == (5, *dims) and data["label"].shape == (5, *dims[1:])
    assert 0.02 < data["label"].mean() < 0.6
    np.testing.assert_array_equal(data["image"][:, -1] > 0.5, data["label"])


def test_each_parameter_shows_in_its_field():
    data = zoo.fields(40, size=16)
    field, (amplitude, slope, stretch) = data["field"][:, 0], data["parameters"].T
    deviation = field.std(axis=(1, 2, 3))
    depth, height = (np.diff(field, axis=axis).std(axis=(1, 2, 3)) / deviation for axis in (1, 2))
    np.testing.assert_allclose(deviation, 2 ** (amplitude / 2), rtol=1e-5)
    assert np.corrcoef(slope, depth + height)[0, 1] > 0.9
    assert np.corrcoef(stretch, height / depth)[0, 1] > 0.8


def idx(array):
    return bytes([0, 0, 8, array.ndim]) + struct.pack(f">{array.ndim}I", *array.shape) + array.tobytes()


@pytest.fixture
def arrays(rng):
    shapes = [(5, 28, 28), (5,), (3, 28, 28), (3,)]
    return [rng.integers(0, 256 if len(shape) > 1 else 10, shape, np.uint8) for shape in shapes]


@pytest.fixture
def folder(tmp_path, arrays):
    (tmp_path / "files").mkdir()
    for name, array in zip(images.FASHION_FILES, arrays):
        (tmp_path / "files" / name).write_bytes(gzip.compress(idx(array)))
    return tmp_path / "files"


@pytest.fixture
def url(folder, tmp_path, monkeypatch):
    """The folder on a loopback server, on a machine with an empty cache and no Debian package."""
    checksums = {path.name: f"md5:{hashlib.md5(path.read_bytes()).hexdigest()}" for path in folder.iterdir()}
    monkeypatch.setattr(images, "FASHION_FILES", {name: checksums[name] for name in images.FASHION_FILES})
    monkeypatch.setattr(images, "DEBIAN_FOLDER", tmp_path / "absent")
    monkeypatch.setattr("pooch.os_cache", lambda name: tmp_path / "cache")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def assert_loaded(parts, arrays):
    for part, pixels, labels in zip(parts, arrays[::2], arrays[1::2]):
        assert part["image"].dtype == np.float32 and part["label"].dtype == np.int64
        np.testing.assert_allclose(part["image"][:, 0], pixels / 255, rtol=1e-6)
        np.testing.assert_array_equal(part["label"], labels)


def test_fashion_mnist_from_a_folder_zipped_or_not(folder, arrays):
    path = folder / "train-images-idx3-ubyte.gz"
    path.with_suffix("").write_bytes(gzip.decompress(path.read_bytes()))
    path.unlink()
    assert_loaded(zoo.fashion_mnist(str(folder)), arrays)


def test_debians_package_comes_before_a_download(folder, arrays, url, monkeypatch):
    monkeypatch.setattr(images, "DEBIAN_FOLDER", folder)
    assert_loaded(zoo.fashion_mnist(url=f"{url}/absent"), arrays)


def test_a_download_happens_once(arrays, url):
    assert_loaded(zoo.fashion_mnist(url=url), arrays)
    assert_loaded(zoo.fashion_mnist(url=f"{url}/absent"), arrays)


def test_a_download_with_the_wrong_checksum_is_not_kept(folder, url, tmp_path):
    (folder / "train-images-idx3-ubyte.gz").write_bytes(b"something else")
    with pytest.raises(ValueError, match="MD5"):
        zoo.fashion_mnist(url=url)
    assert not list(tmp_path.glob("cache/*/*"))


def test_a_failed_download_names_the_other_ways(url):
    with pytest.raises(OSError, match="404.*apt install dataset-fashion-mnist"):
        zoo.fashion_mnist(url=f"{url}/absent")


LABELS = idx(np.zeros(5, np.uint8))


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b"<html>", "not a whole MNIST file"),
        (gzip.compress(LABELS)[:-9], "not a whole MNIST file"),
        (gzip.compress(b""), "not a whole MNIST file"),
        (gzip.compress(LABELS[:-1]), "does not fit its 5 samples"),
        (gzip.compress(LABELS + b"\0"), "does not fit its 5 samples"),
        (gzip.compress(idx(np.zeros((5, 2), np.uint8))), "another header"),
        (gzip.compress(b"\0\0\x08\x01\xff\xff\xff\xff"), "the limit is 1,000,000"),
        (gzip.compress(idx(np.zeros(4, np.uint8))), "4 labels for 5 images"),
    ],
    ids=["text", "cut", "empty", "short", "long", "axes", "huge", "count"],
)
def test_bad_files_are_named(folder, contents, message):
    (folder / "train-labels-idx1-ubyte.gz").write_bytes(contents)
    with pytest.raises(ValueError, match=f"train-labels.*{message}"):
        zoo.fashion_mnist(folder)


def test_a_folder_without_the_files_is_an_error(tmp_path):
    with pytest.raises(FileNotFoundError, match="train-images"):
        zoo.fashion_mnist(tmp_path)
