"""Models from files and to files. The loaders take ``Model``'s keywords, which override the file."""

import os
import warnings
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from .formats import checkpoint
from .formats.contents import Contents
from .formats.disk import PathLike, regular_file, write_once
from .layers import Network
from .layers.base import real_dtype
from .layers.graph import blame
from .model import Model
from .ops.base import require

InputDims = Mapping[str, Sequence[int | None]] | None


def load(path: PathLike, ops: Iterable[Any] = (), **keywords: Any) -> Model:
    """The model that ``Model.save`` wrote, with the optimizer, if it saved one, as ``.optimizer``.

    A checkpoint holds no code, so ``ops`` must list your own classes that the model uses.
    """
    with blame(os.fspath(path)):
        return _model(checkpoint.read(path, ops), keywords)


def import_onnx(
    source: Any,
    input_dims: InputDims = None,
    batch_axes: Mapping[str, int] | None = None,
    *,
    trainable: Collection[str] | None = None,
    exported_for_training: bool = False,
    **keywords: Any,
) -> Model:
    """A model from an ONNX file or ``ModelProto``, with the graph's own names and axis order.

    It takes any batch size. By input's name, ``input_dims`` replaces the declared dims, and ``batch_axes``
    the guess at which axis is the batch. ``trainable`` names the initializers that train; by default, those
    that the source trained. ``exported_for_training`` says that dropout and batch norm nodes that are in
    training mode are to leave it in ``predict``.
    """
    from .formats import onnx

    with blame(os.fspath(source)) if isinstance(source, str | os.PathLike) else nullcontext():
        contents = onnx.read(source, input_dims, batch_axes, trainable, exported_for_training)
    return _model(contents, keywords)


def export_onnx(model: Model, path: PathLike, dtype: Any = None) -> None:
    """Write what ``predict`` computes, in the model's dtype or the given one. Every rank must call it."""
    from .formats import onnx

    weights, dtype = model.gather_weights(), model.dtype if dtype is None else real_dtype(dtype)
    parts = model.network, weights, dtype, model.frozen
    write_once(model.comm, path, lambda: onnx.write(*parts).SerializeToString())


def import_prototext(
    path: PathLike | Sequence[PathLike],
    input_dims: InputDims = None,
    outputs: Sequence[str] | None = None,
    skip: Sequence[str] = (),
    **keywords: Any,
) -> Any:
    """A model from one or several files of LBANN's, or the optimizer if they hold no model.

    ``input_dims`` gives each input's dims, by its name or its data field. ``outputs`` names layers, by
    default the predictions. The model has the files' ``.optimizer`` and ``.metrics``, and ``.skipped``.
    ``skip`` names callbacks and training algorithms to pass over, though they would change training.
    """
    from .formats import prototext

    paths = [path] if isinstance(path, str | os.PathLike) else list(path)
    document = prototext.parse(paths, [skip] if isinstance(skip, str) else skip)
    if document.proto.model.layer:
        result: Any = _model(prototext.read(document, input_dims or {}, outputs), keywords)
    else:
        result = prototext.read_optimizer(document)
        skipped = f", only {', '.join(document.skipped)}" if document.skipped else ""
        require(result, f"{', '.join(map(str, paths))}: there are no layers and no optimizer{skipped}")
    if document.skipped:
        warnings.warn(f"skipped {', '.join(document.skipped)}", stacklevel=2)
    return result


def export_prototext(
    model: Model, path: PathLike, optimizer: Any = None, values: bool = True, input_dims: InputDims = None
) -> None:
    """Write the model, its objective, and ``optimizer`` or else its own, for LBANN. Every rank must call it.

    With ``values=False`` the weights get their initializers in place of the values that they have now.
    ``input_dims`` fixes free axes, which many of LBANN's layers cannot have.
    """
    from .formats import prototext

    parts = Path(path), model.network, model.gather_weights(), model.frozen, model.parallel_strategy
    write_once(
        model.comm,
        path,
        lambda: prototext.write(*parts, optimizer or model.optimizer, values, input_dims).encode(),
    )


def open_model(path: PathLike, input_dims: InputDims = None, **keywords: Any) -> Model:
    """A model from a file in any of the three formats, which its first bytes tell apart."""
    with regular_file(path).open("rb") as file:
        start = file.read(9)
    if start[4:] == b"\0\0\0\0{":  # the length of a header in JSON, and then that header
        require(not input_dims, "a checkpoint has its inputs' dims already")
        return load(path, **keywords)
    if start[:1] == b"\x08":  # protobuf's tag for the first field, the IR version
        return import_onnx(path, input_dims, **keywords)
    damaged = Path(path).suffix in (".onnx", ".safetensors")
    require(not damaged, f"{os.fspath(path)} is corrupt: it does not begin as such a file does")
    model = import_prototext(path, input_dims, **keywords)
    require(isinstance(model, Model), f"{os.fspath(path)} holds an optimizer, but no model")
    return model


def _model(contents: Contents, keywords: Mapping[str, Any]) -> Model:
    network = contents.network
    if keywords.get("comm") is not None:
        _fit_strategies(network, keywords["comm"].size)
    stored = {
        "loss": network.terms,
        "dtype": network.dtype,
        "precision": network.precision,
        "int8": network.int8,
    }
    model = Model(network.outputs, **{**stored, "seed": contents.seed, **keywords})
    model.engine.state.step_count, model.engine.state.epoch_count = contents.step_count, contents.epoch_count
    model.freeze(*[name for name in contents.frozen if name in model.layers or name in model.weights])
    model.optimizer, model.metrics, model.skipped = contents.optimizer, contents.metrics, contents.skipped
    if contents.optimizer_state is not None:
        contents.optimizer.load_state(model, contents.optimizer_state)
    return model


def _fit_strategies(network: Network, size: int) -> None:
    """Strategies never change results, so those that were meant for another number of ranks can go."""
    from .parallel.layout import Layout

    try:
        Layout(network, size)
    except ValueError as error:
        warnings.warn(f"the layers' own strategies are dropped ({error})", stacklevel=4)
        for layer in network.names:
            layer.parallel_strategy = None
