"""Ranks that differ in their model, their optimizer or their batch would train on, and give nonsense.

So before every run they compare one digest. If that differs they compare the facts behind it, and say which.
"""

import inspect
from collections.abc import Mapping
from numbers import Number
from typing import Any

import numpy as np
import xxhash

from ..layers import Layer, LayerTerm, Network
from ..ops.calls import Adopted, is_ours
from ..ranks.comm import Communicator, MismatchError
from ..ranks.comm.errors import name_ranks, ranks_by_text
from ..schedule.runtime.stored import Stored
from .data import Local, Rows
from .layout import Layout

#: Of a larger array, only SAMPLED entries are compared. Reading it all could take minutes.
LARGEST, SAMPLED = 1 << 30, 4096

ADVICE = {
    "call": "Every rank must make the same calls in the same order, and be given the whole batch. "
    "If an error or an interrupt left them a step apart, load a checkpoint, or build the model again.",
    "model": "Build the same model on every rank, with the same seed, backend and strategies.",
    "weights": "Set or load the same weights on every rank, not just on rank 0. Seed any random values.",
    "optimizer": "Give every rank the same optimizer, with the same settings and the same history.",
    "samples": "The ranks' own samples make one batch, so they must have one shape. Pad them to it.",
    "batch": "Give every rank the same whole batch, in the same order: each then reads its own part of it. "
    "Unlike under PyTorch's DDP, do not shuffle, shard or augment by rank. Use one seed on all ranks, or let "
    "fit shuffle. To give each rank samples of its own, wrap them in lb.local_batch on every rank.",
}

Facts = Mapping[str, Mapping[str, Any]]  # by one of ADVICE's topics, and then by name


def digest(x: Any) -> str:
    """Of an array's values and their order, whatever its layout."""
    if isinstance(x, Local | Rows):
        return "a box of its own"
    if isinstance(x, Stored):
        return "stored" if x.samples is None else digest(x.samples)
    x = x.get() if hasattr(x, "__cuda_array_interface__") else np.asarray(x)
    if x.nbytes > LARGEST:
        x = x[np.unravel_index(np.random.default_rng(0).integers(x.size, size=SAMPLED), x.shape)]
    hasher, flags = xxhash.xxh3_64(), ("external_loop", "buffered", "zerosize_ok")
    chunks: Any = [x] if x.flags.c_contiguous else np.nditer(x, flags, [["readonly", "contig"]], order="C")  # type: ignore[call-overload]
    for chunk in chunks:
        hasher.update(chunk.reshape(-1).view(np.uint8))
    return f"{x.dtype} with digest {hasher.hexdigest()}"


def loss_facts(network: Network, terms: Any) -> list[Any]:
    return [(network.name(t.layer), t.scale) if isinstance(t, LayerTerm) else t for t in terms]


def model_facts(layout: Layout, backend: str) -> dict[str, str]:
    network = layout.network
    facts = {
        "backend": backend,
        "loss": loss_facts(network, network.terms),
        "parallel_strategy": repr(layout.default),
        "precision": (network.dtype.name, network.precision, network.int8),
    }
    return {name: str(fact) for name, fact in facts.items()} | {
        f"layer {name}": _layer(layout, name, layer) for name, layer in network.layers.items()
    }


def _layer(layout: Layout, name: str, layer: Layer) -> str:
    network = layout.network
    parents, keys = list(map(network.name, layer.parents)), [network.keys[w] for w in layer.weights.values()]
    backend = getattr(layer.backend, "name", layer.backend)
    # A group's statistics and a join's form are not in the ops, and nor is which axis is the batch.
    more = layer.batch_axis, getattr(layer, "statistics_group_size", None), layout.joins_collectively(name)
    own = " ".join(_settings(node.op) for node in layer.sketch.nodes) or type(layer).__name__
    where = (
        f"{network.dtype_of(layer)}{f' on {backend}' if backend else ''}, split as {layout.describe(name)}"
    )
    return f"{own} of {parents + keys} to {layer.dims} in {where} {more}"


def _settings(value: Any, depth: int = 4) -> str:
    """Text that is the same in every process. Of a user's object, only its constructor's arguments count."""
    if isinstance(value, np.ndarray):
        return digest(value)
    ours = is_ours(value) and not isinstance(value, Adopted)
    if ours or isinstance(value, str | Number | np.generic | None):
        return repr(value)
    if isinstance(value, tuple):
        return f"({', '.join(_settings(item, depth) for item in value)})"
    if inspect.isroutine(value) or inspect.isclass(value):
        return value.__qualname__
    names = [
        name for name in inspect.signature(type(value).__init__).parameters if depth and hasattr(value, name)
    ]
    settings = [f"{name}={_settings(getattr(value, name), depth - 1)}" for name in names]
    return f"{type(value).__name__}({', '.join(settings)})"


def mismatch(comm: Communicator, facts: Facts) -> MismatchError:
    """The first topic on which the ranks differ, with a few of its facts. Every rank must call it."""
    everyone = comm.share({topic: {name: str(x) for name, x in own.items()} for topic, own in facts.items()})
    for topic, advice in ADVICE.items():
        lines = []
        for name in dict.fromkeys(name for theirs in everyone for name in theirs.get(topic, ())):
            texts = ranks_by_text(
                {rank: x.get(topic, {}).get(name, "none") for rank, x in enumerate(everyone)}
            )
            if len(texts) > 1:
                lines.append(
                    "\n".join([f"  {name}", *[f"    {name_ranks(r)}: {text}" for text, r in texts.items()]])
                )
        if lines:
            more = [f"  and {len(lines) - 3} more"] * (len(lines) > 3)
            return MismatchError(
                "\n".join([f"the ranks disagree about the {topic}", *lines[:3], *more, advice])
            )
    return MismatchError(f"the ranks disagree about the order of the model's layers. {ADVICE['model']}")
