"""A checkpoint is one safetensors file: the arrays, and in its metadata the rest as JSON.

The book's page on formats defines it. Every later release must read every earlier version.
"""

import hashlib
import json
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from ..layers import L2WeightRegularization, LayerTerm, Network, Part
from ..layers.graph import blame
from ..ops import Array
from ..ops.base import require, require_count
from ..training import Alternate
from ..training.base import require_optimizer
from .contents import Contents, reading, weight_of
from .disk import PathLike, regular_file, write_once
from .records import Decoder, encode, layer_record, rebuild_layers

FORMAT, VERSION = "lbref", 1


def save(model: Any, path: PathLike, optimizer: Any = None) -> None:
    """Every rank must call it."""
    engine, network, arrays = model.engine, model.network, dict[str, Array]()
    with blame("optimizer"):
        optimizer = Alternate(optimizer) if isinstance(optimizer, list | tuple) else optimizer
        settings = optimizer and encode(require_optimizer(optimizer), arrays, network)
    with engine.state.lock:
        description = {
            "dtype": network.dtype.name,
            "precision": network.precision,
            "int8": network.int8,
            "seed": engine.state.seed,
            "step_count": engine.state.step_count,
            "epoch_count": engine.state.epoch_count,
            "layers": [layer_record(network, x, arrays) for x in network.names if not isinstance(x, Part)],
            "outputs": [network.names[layer] for layer in network.outputs],
            "objective": [_term_record(network, term) for term in network.terms],
            "frozen": sorted(engine.state.frozen),
            "untrained": [key for key, weight in network.weights.items() if not weight.trainable],
            "optimizer": settings,
        }
        arrays |= {f"weights/{key}": values for key, values in model.gather_weights().items()}
        state = optimizer.state(model) if optimizer else {}
        arrays |= {f"optimizer/{name}": values for name, values in state.items()}
    write_once(model.comm, path, lambda: _serialize(description, arrays))


def _term_record(network: Network, term: Any) -> dict[str, Any]:
    if isinstance(term, LayerTerm):
        return {"layer": network.names[term.layer], "scale": float(term.scale)}
    return {"l2": None if term.weights is None else list(term.weights), "scale": float(term.scale)}


def _serialize(description: Mapping[str, Any], arrays: Mapping[str, Array]) -> bytes:
    text = json.dumps(description, allow_nan=False)
    arrays = {name: np.asarray(x, x.dtype.newbyteorder("<"), order="C") for name, x in arrays.items()}
    metadata = {
        "format": FORMAT,
        "format_version": str(VERSION),
        "model": text,
        "sha256": _digest(text, arrays),
    }
    return safetensors.numpy.save(arrays, metadata)


def _digest(text: str, arrays: Mapping[str, Array]) -> str:
    """safetensors notices a file that is too short, but not a byte that has changed."""
    digest = hashlib.sha256(text.encode())
    for name in sorted(arrays):
        array = arrays[name]
        digest.update(f"{name} {array.dtype.name} {'x'.join(map(str, array.shape))}\n".encode())
        digest.update(array.reshape(-1).data)
    return digest.hexdigest()


def read(path: PathLike, classes: Iterable[Any] = ()) -> Contents:
    text, arrays = _open(path)
    with reading("the checkpoint"):
        description, decode = json.loads(text), Decoder(arrays, classes)
        untrained = set(description["untrained"])
        weights = {key: weight_of(x, key not in untrained) for key, x in _under("weights/", arrays).items()}
        made = decode.layers = rebuild_layers(description["layers"], weights, decode)
        outputs = [made[name] for name in description["outputs"]]
        terms = [
            LayerTerm(made[term["layer"]], term["scale"])
            if "layer" in term
            else L2WeightRegularization(term["scale"], term["l2"] and tuple(term["l2"]))
            for term in description["objective"]
        ]
        network = Network(
            outputs, terms, description["dtype"], description["precision"], int8=description["int8"]
        )
        require(network.weights == weights, "its weights are not those of its layers")
        optimizer = decode(description["optimizer"])
        counts = [require_count(key, description[key], 0) for key in ("seed", "step_count", "epoch_count")]
        state = None if optimizer is None else _under("optimizer/", arrays)
        optimizer = optimizer and require_optimizer(optimizer)
        contents = Contents(network, list(description["frozen"]), optimizer, state)
        contents.seed, contents.step_count, contents.epoch_count = counts
        return contents


def _open(path: PathLike) -> tuple[str, dict[str, Array]]:
    try:
        with safetensors.safe_open(regular_file(path), "numpy") as file:
            metadata = file.metadata() or {}
            require(
                metadata.get("format") == FORMAT, "it is a safetensors file, but not a checkpoint of lbref"
            )
            version = metadata.get("format_version")
            newer = f"its format version is {version}, not {VERSION}: it needs a newer release of lbref"
            require(version == str(VERSION), newer)
            arrays = {name: file.get_tensor(name) for name in file.offset_keys()}
    except (safetensors.SafetensorError, TypeError) as error:
        raise ValueError(f"not a checkpoint, or a truncated or corrupt one ({error})") from None
    text = metadata.get("model", "")
    require(
        metadata.get("sha256") == _digest(text, arrays), "the checkpoint is corrupt: its checksum is wrong"
    )
    return text, arrays


def _under(prefix: str, arrays: Mapping[str, Array]) -> dict[str, Array]:
    return {name.removeprefix(prefix): x for name, x in arrays.items() if name.startswith(prefix)}
