"""PyTorch at its best: a fused optimizer, in-place ReLUs, and batch norm folded for inference. No TF32."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import distributed, nn

from ..ops import Array
from .contenders import first_update, kernel_arrays
from .peer import to_torch
from .torch_layers import MODULES
from .worker import STATE
from .workload import ADAMW_RATE, DECAY, EPS, LEARN_RATE, MOMENTUM, Entry, Workload

Tensors = dict[str, Any]
CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def entry(
    workload: Workload, device: str, channels_last: bool = False, compiled: bool = False, graphs: bool = False
) -> Entry:
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.benchmark = True
    if compiled:
        torch.compiler.reset()
        torch._inductor.config.freezing = workload.task == "predict"
    if workload.one_layer:
        return _kernel(workload, device, compiled)

    def arranged(x: Any) -> Any:
        # Not contiguous(), which leaves one channel's strides as they are, and PyTorch on its other path.
        applies = channels_last and x.ndim in CHANNELS_LAST and x.is_floating_point()
        return x.to(memory_format=CHANNELS_LAST[x.ndim]) if applies else x

    training, blueprint, comm = workload.task == "train", workload.build(), STATE.get("comm")
    forward = module = to_torch(blueprint.model(backend="reference"), loss=training).train(training)
    batch = {name: x for name, x in workload.batch().items() if name in module.inputs}
    if not training:
        module.fold_batch_norm()
    for parameter in module.to(device).parameters():
        parameter.data = arranged(parameter.data)
    optimizer: Any = torch.optim.SGD(module.parameters(), LEARN_RATE, MOMENTUM, fused=True)
    if workload.adamw:
        settings: Any = {"eps": EPS, "weight_decay": DECAY, "fused": True, "capturable": graphs}
        optimizer = torch.optim.AdamW(module.parameters(), ADAMW_RATE, **settings)
    if workload.precision == "int8":
        forward = torch.ao.quantization.quantize_dynamic(module, {nn.LSTM})
    if comm:
        forward = _data_parallel(module, comm)
        share = workload.batch_size // comm.size
        batch = {name: x[comm.rank * share :][:share] for name, x in batch.items()}
    if compiled:
        forward = torch.compile(forward)

    def compute(tensors: Tensors) -> Any:
        with torch.autocast(device, torch.bfloat16) if workload.precision == "bfloat16" else nullcontext():
            result = forward({name: arranged(x.to(device)) for name, x in tensors.items()})
        if training:
            optimizer.zero_grad()
            result.backward()
            optimizer.step()
        return result

    def step() -> Any:
        with torch.inference_mode(not training):
            result = run({name: torch.from_numpy(x) for name, x in batch.items()})
            return (
                result.item() if training else {name: y.float().cpu().numpy() for name, y in result.items()}
            )

    def weights() -> dict[str, Array]:
        return {key: weight.detach().cpu().numpy() for key, weight in module.weights.items()}

    run: Callable[[Tensors], Any] = compute
    evidence = first_update(step, weights, blueprint.network.trainable())[1] if training else step()
    if comm:
        evidence["loss"] = comm.allreduce(evidence["loss"]) / comm.size
    if graphs:
        with torch.inference_mode(not training):
            run = _captured(compute, {name: torch.from_numpy(x).to(device) for name, x in batch.items()})
    return step, evidence


def join_gloo(comm: Any) -> None:
    if not distributed.is_initialized():
        store = distributed.FileStore(f"{STATE['folder']}/rendezvous", comm.size)
        distributed.init_process_group("gloo", store=store, rank=comm.rank, world_size=comm.size)


def _data_parallel(module: Any, comm: Any) -> Any:
    join_gloo(comm)
    return nn.parallel.DistributedDataParallel(
        module, forward_sync_buffers=False, gradient_as_bucket_view=True
    )


def _captured(compute: Callable[[Tensors], Any], fixed: Tensors) -> Callable[[Tensors], Any]:
    """``compute`` as one CUDA graph, which reads the tensors ``fixed``."""
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):  # lazy initialization must be over before the capture
        for _ in range(3):
            compute(fixed)
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph):
        result = compute(fixed)

    def replay(tensors: Tensors) -> Any:
        for name, x in tensors.items():
            fixed[name].copy_(x)
        graph.replay()
        return result

    return replay


def _kernel(workload: Workload, device: str, compiled: bool) -> Entry:
    layer, arrays, upstream = kernel_arrays(workload)
    module = MODULES[type(layer)](layer).to(device)
    x, dy = (torch.from_numpy(array).to(device) for array in (arrays[0], upstream))
    for parameter, array in zip(module.parameters(), arrays[1:], strict=True):
        parameter.data.copy_(torch.from_numpy(array).reshape(parameter.shape))
    sources = [x.requires_grad_(), *module.parameters()]
    forward = torch.compile(module) if compiled else module

    def step() -> list[Any]:
        y = forward(x)
        gradients = torch.autograd.grad(y, sources, dy)
        if device == "cuda":
            torch.cuda.synchronize()
        return [y, *gradients]

    return step, {f"result {i}": y.detach().cpu().numpy() for i, y in enumerate(step())}
