"""Every named measurement, as "suite/name", with the ratio that lbref aims for."""

from functools import partial
from itertools import product
from typing import Any

from .. import layers as L
from .. import zoo
from . import generative, measures, networks, real_networks
from .contenders import RUNTIMES
from .measures import Measure
from .networks import Build, convolutions, perceptron, scale_bias, tagger
from .shared_machine import shared_machine
from .workload import Workload

#: What runs when nothing is named.
QUICK = ("cnn/lenet5", "cnn/unet", "gru/small", "lstm/small", "predict/lenet5-*", "scale-bias/small")
SWEEP = 28

MEASURES: dict[str, Measure] = {}


def add(
    name: str, build: Build, batch: int, task: str = "train", compiles: bool = False, **targets: float
) -> None:
    targets = {peer.replace("_", " "): ratio for peer, ratio in targets.items()}
    MEASURES[name] = partial(measures.speed, Workload(build, batch, task, targets, compiles=compiles))


build: Any
unet = partial(zoo.unet, (1, 64, 64), width=16, levels=3)
for name, build, batch, target in [
    ("lenet5", zoo.lenet5, 64, 2),
    ("resnet18", zoo.resnet18, 32, 2),
    ("vgg", zoo.vgg, 32, 2),
    ("unet", unet, 8, 2),
    ("3d", partial(zoo.cosmoflow, 64), 2, 1.5),
]:
    add(f"cnn/{name}", build, batch, compiles=True, torch=target)

for cell, target in ("GRU", 2), ("LSTM", 1.3):
    for name, steps, batch, size in ("small", 32, 16, 64), ("medium", 64, 32, 256), ("large", 50, 64, 512):
        add(f"{cell.lower()}/{name}", partial(tagger, cell, steps, size), batch, torch=target)
    add(f"{cell.lower()}/one-sample", partial(tagger, cell, 100, 128), 1, torch=target)
    add(
        f"{cell.lower()}/stacked",
        partial(tagger, cell, 32, 128, num_layers=2, bidirectional=True),
        32,
        torch=target,
    )

for name, dims, batch in (
    ("small", (3, 32, 32), 64),
    ("medium", (16, 32, 32), 64),
    ("large", (64, 56, 56), 32),
):
    for suffix, task in ("", "kernel"), ("-run", "run"):
        add(
            f"scale-bias/{name}{suffix}",
            partial(scale_bias, *dims),
            batch,
            task,
            True,
            torch=2,
            torch_compiled=1,
        )
add("scale-bias/step", partial(scale_bias, 16, 32, 32), 64, compiles=True, torch=2, torch_compiled=1)

for batch in 1, 64:
    for name, build in ("lenet5", zoo.lenet5), ("resnet18", zoo.resnet18):
        add(f"predict/{name}-{batch}", build, batch, "predict", True, torch=2, onnxruntime=1)
    for cell in "GRU", "LSTM":
        add(
            f"predict/{cell.lower()}-{batch}",
            partial(tagger, cell, 64, 256),
            batch,
            "predict",
            torch=2,
            onnxruntime=1,
        )

for width, depth, heads, length, batch, target in [
    (64, 2, 4, 64, 16, 2),
    (128, 4, 4, 128, 16, 1.4),
    (384, 4, 6, 256, 4, 1),
    (128, 2, 4, 2048, 1, 1.7),
]:
    build = partial(zoo.gpt, width=width, depth=depth, num_heads=heads, length=length)
    workload = Workload(build, batch, targets={"torch": target}, adamw=True)
    MEASURES["gpt/long" if batch == 1 else f"gpt/{width}"] = partial(measures.speed, workload)
long_gpt = workload
for batch in 1, 8:
    add(
        f"predict/vit-{batch}",
        partial(zoo.vit, (3, 224, 224), 16, 384, 12, 6, 1000),
        batch,
        "predict",
        torch=1.1,
        onnxruntime=1.1,
    )

for name in (
    "efficientnet_b0",
    "mobilenet_v2",
    "mobilenet_v3_large",
    "convnext_tiny",
    "densenet121",
    "resnet50",
):
    MEASURES[f"real-train/{name}"] = partial(real_networks.speed, name, 8, "train", {"torch": 2})
    for batch in 1, 8:
        aims = dict.fromkeys(RUNTIMES, 1.25)
        MEASURES[f"real-predict/{name}-{batch}"] = partial(real_networks.speed, name, batch, "predict", aims)
for name, batch in product(("vit", "bert"), (1, 8)):
    aims = dict.fromkeys(RUNTIMES, 1.1)
    MEASURES[f"real-predict/{name}-{batch}"] = partial(real_networks.speed, name, batch, "predict", aims)

for name, build, batch in [
    ("depthwise", partial(convolutions, (96, 28, 28), 96, 3, padding=1, groups=96), 32),
    ("grouped", partial(convolutions, (128, 14, 14), 128, 3, padding=1, groups=8), 32),
    ("pointwise", partial(convolutions, (256, 28, 28), 128, 1), 16),
    ("strided", partial(convolutions, (32, 56, 56), 96, 3, stride=2, padding=1), 16),
    ("stem", partial(convolutions, (3, 112, 112), 64, 7, stride=2, padding=3, depth=1), 16),
    ("dilated", partial(convolutions, (48, 28, 28), 48, 3, padding=2, dilation=2), 16),
    ("1d", partial(convolutions, (64, 512), 64, 5, padding=2), 16),
    ("odd-channels", partial(convolutions, (13, 31, 29), 37, 3, padding=1), 16),
    ("deconvolution", partial(convolutions, (64, 16, 16), 32, 4, 2, 1, kind=L.Deconvolution), 16),
    ("ragged", partial(tagger, "LSTM", 64, 128, ragged=True), 32),
    ("wide", partial(perceptron, 2048, 2048, 2048), 128),
    ("characters", partial(zoo.char_rnn, "gru", steps=64, streaming=False), 32),
]:
    add(f"layers/{name}", build, batch, torch=0.9)

for name, build, batch in [
    ("vae", zoo.vae, 64),
    ("vae-atom", partial(zoo.vae, latent=128, encoder_size=256, decoder_size=512, decoder_layers=3), 32),
    ("gan", zoo.dcgan, 64),
    ("gan-32", partial(zoo.dcgan, 32, 3, 32, 100), 64),
]:
    MEASURES[f"generative/{name}"] = partial(generative.speed, Workload(build, batch, targets={"torch": 2.5}))

for seed in range(SWEEP):
    text, build, batch = networks.random_network(seed)
    add(f"sweep/{text} N{batch}", build, batch, torch=0.9)

lenet, resnet = Workload(zoo.lenet5, 64, compiles=False), Workload(zoo.resnet18, 32)
MEASURES["reference/lenet5"] = partial(
    measures.speed, Workload(zoo.lenet5, 64, targets={"torch": 0.1}, compiles=False), backend="reference"
)

BFLOAT16 = "avx512_bf16", "amx_bf16"
for name, build, batch in ("resnet18", zoo.resnet18, 32), ("gru", partial(tagger, "GRU", 64, 256), 32):
    workload = Workload(build, batch, "train", {"torch": 1.5}, "bfloat16", compiles=False)
    MEASURES[f"bfloat16/{name}"] = partial(measures.reduced, workload, BFLOAT16)
workload = Workload(partial(tagger, "LSTM", 50, 512), 64, "predict", {"float32": 2}, "int8", compiles=False)
MEASURES["int8/lstm"] = partial(measures.reduced, workload, ("avx_vnni", "avx512_vnni"))

deep_gpt = Workload(partial(zoo.gpt, depth=16), 16, adamw=True)
MEASURES |= {
    "memory/micro-batches": partial(measures.less_memory, deep_gpt, 1.1, micro_batches=4),
    "memory/recompute": partial(measures.less_memory, deep_gpt, 1.4, recompute=True),
    "memory/resnet18": partial(measures.peak_memory, resnet),
    "memory/gpt-long": partial(measures.peak_memory, long_gpt),
    "fit/lenet5": partial(measures.fit_overhead, lenet, 100),
}

stack = partial(convolutions, (32, 16, 16), 32, 3, padding=1)
for name, small, large in [
    ("batch", Workload(stack, 32), Workload(stack, 320)),
    ("length", Workload(partial(tagger, "GRU", 50, 64), 16), Workload(partial(tagger, "GRU", 500, 64), 16)),
    ("depth", Workload(partial(stack, depth=8), 16), Workload(partial(stack, depth=80), 16)),
    ("gpt-depth", Workload(partial(zoo.gpt, width=64), 8), Workload(partial(zoo.gpt, width=64, depth=40), 8)),
]:
    MEASURES[f"growth/{name}"] = partial(measures.growth, small, large)

MEASURES["start/import"] = partial(measures.start_up, "import lbref", 0.3)
for name, budget in ("resnet18", 20), ("gpt", 25), ("vae", 25):
    program = (
        f"import lbref as lb; net = lb.zoo.{name}(); "
        "net.model(backend=BACKEND).train_step(net.random_batch(32), lb.SGD(0.01, momentum=0.9))"
    )
    MEASURES[f"start/{name}-warm"] = partial(measures.start_up, program, 3)
    MEASURES[f"start/{name}-cold"] = partial(measures.start_up, program, budget, cold=True)

for name, build, batch in ("cnn", zoo.lenet5, 64), ("gru", partial(tagger, "GRU", 100, 128), 1):
    MEASURES[f"shared/{name}"] = partial(shared_machine, Workload(build, batch, targets={"torch": 10}))

# Last, so that idle clusters disturb nothing else.
MEASURES |= {
    "ranks/lenet5-ddp": partial(measures.two_ranks, Workload(zoo.lenet5, 64, targets={"torch": 2})),
    "ranks/resnet18-ddp": partial(
        measures.two_ranks, Workload(networks.resnet18_with_local_statistics, 32, targets={"torch": 2})
    ),
    "ranks/resnet18": partial(measures.two_ranks, Workload(zoo.resnet18, 64, targets={"one rank": 1.75})),
    "ranks/3d": partial(
        measures.two_ranks,
        Workload(partial(zoo.cosmoflow, 128), 1, targets={"one rank": 1.75}),
        parallel_strategy=L.ParallelStrategy(depth_groups=2),
    ),
}

SPLITS: list[Any] = [
    ("sample", "DDP", 1.4, {}, {}),
    ("zero3", "FSDP2", 1.7, {"zero_stage": 3}, {}),
    ("tensor", "DTensor", 2.4, {"tensor_groups": 2}, {}),
    ("1f1b", "1F1B", 1.5, {"pipeline_groups": 2}, {"micro_batches": 8}),
]
for name, way, target, strategy, options in SPLITS:
    workload = Workload(zoo.gpt, 16, targets={"torch": target}, adamw=True)
    MEASURES[f"ranks/gpt-{name}"] = partial(measures.split_gpt, workload, way, strategy, **options)
