"""The ways to run a workload. Each is set up in a worker's process, and gives an ``Entry``."""

import copy
import importlib
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from contextlib import redirect_stderr, redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import lbref as lb

from ..backend import Buffers, Kernel, Problem, Spec, get_backend
from ..ops import Array
from .worker import STATE
from .workload import LEARN_RATE, MOMENTUM, Entry, Step, Workload

#: The peers that are lbref on another backend.
OWN_PEERS = ("reference", "numba", "onednn")


def lbref(workload: Workload, backend: Any, **keywords: Any) -> Entry:
    """Through the public API, on NumPy arrays. Among ranks, the model is split as ``keywords`` say."""
    if workload.one_layer:
        return (_run if workload.task == "run" else _kernel)(workload, backend)
    precision = workload.precision if workload.precision == "bfloat16" else None
    model = workload.build().model(backend=backend, precision=precision, comm=STATE.get("comm"), **keywords)
    batch, optimizer = workload.batch(), workload.optimizer()
    if all(getattr(model.backend, option, False) for option in ("graphs", "deterministic")):
        require_exact_replays(workload, model)
    if workload.precision == "int8":
        model = lb.quantize(model, batch)
    kernels = [task.kernel for task in model.schedule(batch, workload.task == "train").tasks]
    announce("predict" if workload.task == "predict" else "train_step", kernels)
    if workload.task == "predict":
        return lambda: model.predict(batch), model.predict(batch)
    return first_update(
        lambda: model.train_step(batch, optimizer), model.gather_weights, model.network.trainable()
    )


def announce(call: str, kernels: Iterable[Kernel]) -> None:
    """Leave word for the row of what is timed, and of how many kernels are whose."""
    owners = Counter(kernel.label.partition(":")[0] for kernel in kernels).most_common()
    counts = [f"{owner} ({count})" if len(owners) > 1 else owner for owner, count in owners]
    STATE["what"] = f"{call} on {', '.join(counts)}"


def require_exact_replays(workload: Workload, model: Any) -> None:
    """Peers are compared with the first step, but what is timed on a GPU is the replay of a CUDA graph."""
    single_calls = copy.copy(model.backend)
    single_calls.graphs = False
    replayed, eager = model.copy(), model.copy(backend=single_calls)
    sgd = lb.SGD(lambda step: LEARN_RATE / (1 + step), momentum=MOMENTUM)
    for step in range(4):
        batch = workload.build().random_batch(workload.batch_size, seed=step)
        ours, expected = (
            each.predict(batch)
            if workload.task == "predict"
            else {"loss": each.train_step(batch, sgd), **each.gather_weights()}
            for each in (replayed, eager)
        )
        for key, value in expected.items():
            if not np.array_equal(ours[key], value):
                raise RuntimeError(f"in step {step + 1}, {key} differs with and without CUDA graphs")


def first_update(step: Step, weights: Callable[[], Mapping[str, Array]], keys: Any) -> Entry:
    """The evidence of a training step: its loss, and an even sample of how it moved each trainable weight."""
    first = weights()  # an imported network has other names and another order, but the same values
    keys = sorted(keys, key=lambda key: (first[key].size, first[key].max(), first[key].min()))

    def sample() -> Array:
        now = weights()
        return np.concatenate([now[key].flat[:: now[key].size // 1000 + 1] for key in keys])

    before, loss = sample(), step()
    return step, {"loss": np.array(loss), "update": sample() - before}


def epoch(workload: Workload, backend: Any, batches: int, fit: bool) -> Entry:
    """An epoch by ``fit``, with its checks, shuffling and progress bar, or by bare steps on slices."""
    model, sgd = workload.build().model(backend=backend), workload.optimizer()
    data, size = workload.batch(batches), workload.batch_size
    announce("an epoch of fit", [task.kernel for task in model.schedule(workload.batch()).tasks])

    def by_fit() -> None:
        with tempfile.TemporaryFile("w") as bar, redirect_stderr(bar), redirect_stdout(bar):
            model.fit(data, sgd, batch_size=size)

    def by_steps() -> None:
        for start in range(0, batches * size, size):
            model.train_step({name: x[start : start + size] for name, x in data.items()}, sgd)

    return by_fit if fit else by_steps, {}


def repeated(count: int, workload: Workload, backend: Any) -> Entry:
    step, _ = lbref(workload, backend)
    return lambda: [step() for _ in range(count)], {}


def kernel_arrays(workload: Workload) -> tuple[Any, list[Array], Array]:
    """The one layer, its input and weights, and the gradient of its output."""
    (layer,), rng = workload.build().outputs, np.random.default_rng(0)
    shapes: list[Any] = [(workload.batch_size, *each.dims) for each in (layer, *layer.parents)]
    shapes += [weight.shape for weight in layer.weights.values()]
    dy, *inputs = (rng.standard_normal(shape, np.float32) for shape in shapes)
    return layer, inputs, dy


def _run(workload: Workload, backend: Any) -> Entry:
    layer, (x, *weights), dy = kernel_arrays(workload)
    model = lb.Model(layer, backend=backend)
    model.weights = dict(zip(model.weights, weights))
    announce("forward and backward", [task.kernel for task in model.schedule(x).tasks])

    def step() -> list[Array]:
        run = model.forward(x)
        gradients = run.backward(dy)
        return [*run.outputs.values(), *gradients.inputs.values(), *gradients.weights.values()]

    return step, {f"result {i}": array for i, array in enumerate(step())}


def _kernel(workload: Workload, name: Any) -> Entry:
    (layer, arrays, upstream), backend = kernel_arrays(workload), get_backend(name)
    kernel = backend.plan(Problem.of(layer.op, [Spec(x.shape, x.dtype) for x in arrays]))
    announce("the kernel alone", [kernel])
    inputs, dinputs = ([backend.empty(spec) for spec in kernel.inputs] for _ in range(2))
    y, dy = (backend.empty(kernel.outputs[0]) for _ in range(2))
    saved, early, late = (
        {key: backend.empty(spec) for key, spec in specs.items()}
        for specs in (kernel.saved, kernel.forward_scratch, kernel.backward_scratch)
    )
    for buffer, array in zip([*inputs, dy], [*arrays, upstream]):
        backend.upload(buffer, array)
    notes: dict[str, Any] = {}
    calls = kernel.forward(Buffers(backend, inputs, [y], saved, early, notes))
    calls += kernel.backward(Buffers(backend, inputs, [y], saved, late, notes, [dy], dinputs))
    step = backend.replay([backend.replay(calls, repeated=True), backend.synchronize])
    step()
    return step, {f"result {i}": backend.download(x) for i, x in enumerate([y, *dinputs])}


def pytorch(workload: Workload, device: str, **options: bool) -> Entry:
    """Only the worker may import PyTorch."""
    return importlib.import_module(f"{__package__}.torch_steps").entry(workload, device, **options)


def pytorch_gpt(workload: Workload, way: str, **options: Any) -> Entry:
    return importlib.import_module(f"{__package__}.torch_gpt").entry(workload, way, **options)


def onnxruntime(path: Path, batch: Mapping[str, Array], threads: int) -> Entry:
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    options.add_free_dimension_override_by_name("batch", len(next(iter(batch.values()))))
    session = ort.InferenceSession(path, options, ["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    feed = {source.name: batch[source.name] for source in session.get_inputs()}
    return lambda: session.run(names, feed), dict(zip(names, session.run(names, feed)))


def openvino(path: Path, batch: Mapping[str, Array], threads: int) -> Entry:
    """For fixed shapes and in float32: by default it would take bfloat16 where the CPU has that."""
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # or importing would report to Intel
    import openvino as ov

    core = ov.Core()
    model = core.read_model(path)
    feed = {name: batch[name] for source in model.inputs for name in source.names & batch.keys()}
    model.reshape({name: list(x.shape) for name, x in feed.items()})
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": threads}
    request = core.compile_model(
        model, "CPU", {"PERFORMANCE_HINT": "LATENCY", **settings}
    ).create_infer_request()
    step = partial(request.infer, feed, share_inputs=True)
    return step, {name: y for output, y in step().items() for name in output.names}


#: The peers that run an ONNX file.
RUNTIMES = {"onnxruntime": onnxruntime, "openvino": openvino}


def through_onnx(runtime: str, workload: Workload, threads: int) -> Entry:
    with tempfile.TemporaryDirectory() as folder:
        lb.export_onnx(workload.build().model(backend="reference"), path := Path(folder, "model.onnx"))
        return RUNTIMES[runtime](path, workload.batch(), threads)


def matmul(size: int) -> Entry:
    """A float32 product by NumPy's BLAS."""
    a, b, product = np.ones((3, size, size), np.float32)
    return lambda: np.matmul(a, b, out=product), {}
