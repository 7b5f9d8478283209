"""The zoo's GPT as PyTorch users would write it, split over gloo ranks in each of PyTorch's four ways."""

from collections.abc import Callable
from typing import Any

import torch
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn import functional

from ..ops import Array
from .contenders import first_update
from .torch_steps import join_gloo
from .worker import STATE
from .workload import ADAMW_RATE, DECAY, EPS, Entry, Workload

#: It fills in the gradients, and returns this rank's term of the loss.
Backward = Callable[[], Any]


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.head_width, self.norm1, self.norm2 = width // heads, nn.LayerNorm(width), nn.LayerNorm(width)
        self.query, self.key, self.value, self.output = (nn.Linear(width, width) for _ in range(4))
        self.expand, self.project = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, h: Any) -> Any:
        x, linears = self.norm1(h), (self.query, self.key, self.value)
        q, k, v = (linear(x).unflatten(-1, (-1, self.head_width)).transpose(1, 2) for linear in linears)
        y = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        h = h + self.output(y.transpose(1, 2).flatten(2))
        return h + self.project(functional.gelu(self.expand(self.norm2(h)), approximate="tanh"))


class GPT(nn.Module):
    """With the weights of a model from ``zoo.gpt``. A pipeline's stage is not both ``first`` and ``last``."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.tokens, self.positions = (
            nn.Parameter(torch.tensor(model.weights[key]))
            for key in ("tokens.embeddings", "positions.embeddings")
        )
        width, self.first, self.last = self.tokens.shape[1], True, True
        heads = [layer.num_heads for name, layer in model.layers.items() if name.endswith("_attention")]
        self.blocks = nn.ModuleDict({f"block{i}": Block(width, count) for i, count in enumerate(heads)})
        self.norm = nn.LayerNorm(width)
        for key, parameter in self.by_key().items():
            parameter.data.copy_(torch.tensor(model.weights[key]))

    def by_key(self) -> dict[str, Any]:
        """Its parameters, under lbref's keys."""
        found = {"tokens.embeddings": self.tokens, "positions.embeddings": self.positions}
        modules = {
            f"{block}_{name}": x for block in self.blocks for name, x in self.blocks[block].named_children()
        }
        for name, module in {**modules, "norm": self.norm}.items():
            block, _, role = name.partition("_")
            stem = f"{block}_attention.{role}_" if role in ("query", "key", "value", "output") else f"{name}."
            found[stem + ("scale" if "norm" in name else "matrix")] = module.weight
            found[stem + "bias"] = module.bias
        return found

    def forward(self, x: Any) -> Any:
        h = functional.embedding(x, self.tokens) + self.positions if self.first else x
        for block in self.blocks.values():
            h = block(h)
        return functional.linear(self.norm(h), self.tokens) if self.last else h


def cross_entropy(scores: Any, labels: Any) -> Any:
    return functional.cross_entropy(scores.flatten(0, 1), labels.flatten())


def _plain(module: Any, text: Any, labels: Any) -> Backward:
    def backward() -> Any:
        (loss := cross_entropy(module(text), labels)).backward()
        return loss / distributed.get_world_size()

    return backward


def _mine(*tensors: Any) -> list[Any]:
    return [x.chunk(distributed.get_world_size())[distributed.get_rank()] for x in tensors]


def ddp(gpt: GPT, mesh: Any, text: Any, labels: Any) -> Backward:
    return _plain(
        nn.parallel.DistributedDataParallel(gpt, gradient_as_bucket_view=True), *_mine(text, labels)
    )


def fsdp(gpt: GPT, mesh: Any, text: Any, labels: Any) -> Backward:
    for module in (*gpt.blocks.values(), gpt):
        fully_shard(module, mesh=mesh)
    return _plain(gpt, *_mine(text, labels))


def dtensor(gpt: GPT, mesh: Any, text: Any, labels: Any) -> Backward:
    """The blocks alone, with allreduces: on gloo a reduce-scatter is no cheaper."""
    plan: dict[str, Any] = {name: ColwiseParallel() for name in ("query", "key", "value", "expand")}
    for block in gpt.blocks.values():
        parallelize_module(block, mesh, plan | {name: RowwiseParallel() for name in ("output", "project")})
    return _plain(gpt, text, labels)


def one_f_one_b(gpt: GPT, mesh: Any, text: Any, labels: Any, micro_batches: int) -> Backward:
    rank, size, names = distributed.get_rank(), distributed.get_world_size(), list(gpt.blocks)
    gpt.first, gpt.last = rank == 0, rank == size - 1
    for name in (name for i, name in enumerate(names) if i * size // len(names) != rank):
        del gpt.blocks[name]
    schedule = Schedule1F1B(PipelineStage(gpt, rank, size, torch.device("cpu")), micro_batches, cross_entropy)

    def backward() -> Any:
        losses: list[Any] = []
        schedule.step(*[text] * gpt.first, target=labels, losses=losses, return_outputs=False)
        distributed.all_reduce(gpt.tokens.grad)  # both stages have a copy
        return sum(losses, torch.zeros(())) / micro_batches

    return backward


WAYS: dict[str, Any] = {"DDP": ddp, "FSDP2": fsdp, "DTensor": dtensor, "1F1B": one_f_one_b}


def entry(workload: Workload, way: str, **options: Any) -> Entry:
    comm, model, batch = STATE["comm"], workload.build().model(backend="reference"), workload.batch()
    join_gloo(comm)
    gpt, tensors = GPT(model), [torch.from_numpy(batch[name]) for name in ("text", "next")]
    backward = WAYS[way](gpt, init_device_mesh("cpu", (comm.size,)), *tensors, **options)
    # A fused update takes either plain tensors or DTensors.
    groups = [[x for x in gpt.parameters() if isinstance(x, DTensor) == split] for split in (False, True)]
    settings: Any = {"eps": EPS, "weight_decay": DECAY, "fused": True}
    adamw = torch.optim.AdamW([{"params": own} for own in groups if own], ADAMW_RATE, **settings)

    def step() -> float:
        adamw.zero_grad()
        loss = backward()
        adamw.step()
        return float(loss.item())

    def weights() -> dict[str, Array]:
        """Each from the rank that trains it."""
        own = {key: x.full_tensor() if isinstance(x, DTensor) else x for key, x in gpt.by_key().items()}
        unused = ("positions.",) * (not gpt.first) + ("norm.",) * (not gpt.last)
        arrays = {key: x.detach().numpy() for key, x in own.items() if not key.startswith(unused)}
        return {key: x for theirs in comm.share(arrays) for key, x in theirs.items()}

    evidence = first_update(step, weights, model.network.trainable())[1]
    return step, evidence | {"loss": comm.allreduce(evidence["loss"])}
