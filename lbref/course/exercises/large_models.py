"""Week 8: ZeRO, tensor parallelism, ring attention, pipelines, and planning a large run."""

import itertools
from typing import Any

import numpy as np

from ... import zoo
from ...layers import ParallelStrategy
from ...ops import Array
from ...parallel import CostModel, Timetable, Trace
from ...training import Adam
from ..checking import Rng, Wrong, exercise, expect, expect_close, normal, sizes
from ..ranks import run

# ZeRO


@exercise(
    "A weight has 2 bytes of itself, 2 of its gradient and 12 of the optimizer's state.",
    "Stage 1 divides the 12 by the ranks, stage 2 also the gradient's 2, and stage 3 all 16.",
)
def mixed_precision_bytes(answer: Any, rng: Rng) -> None:
    (ranks,) = sizes(rng, 1, 2, 64)
    count = ranks * int(rng.integers(1, 10**6))
    for stage, whole in enumerate((16, 4, 2, 0)):
        expected = count * (whole + (16 - whole) / ranks)
        expect_close(f"For stage {stage} on {ranks} ranks, the count", answer(count, ranks, stage), expected)


@exercise(
    "dx needs the whole of w, whose shape follows from those of x and dy.",
    "x.T @ dy is this rank's term of the whole gradient. Which collective sums terms and leaves a piece?",
)
def sharded_backward(answer: Any, rng: Rng) -> str:
    ranks, rows, columns = sizes(rng, 3, 2, 5)
    x, dy, w = normal(rng, (2 * ranks + 1, rows), (2 * ranks + 1, columns), (rows, columns))
    dys, xs, shards, dxs, gradients = (
        np.array_split(whole, ranks) for whole in (dy, x, w.ravel(), dy @ w.T, (x.T @ dy).ravel())
    )
    outcome = run(answer, dys, xs, shards).expect(list(zip(dxs, gradients)))
    return outcome.within(bytes=16 * len(shards[0]) * (ranks - 1))


@exercise(
    "How many times does each entry of the gradient come up in the sum of squares?",
    "The shards' squares need the allreduce. Every rank already has all of the bias's.",
)
def clip_shards(answer: Any, rng: Rng) -> None:
    ranks, count = sizes(rng, 2)
    matrix, bias = normal(rng, (3 * ranks + 1,), (count,))
    length, shards = np.linalg.norm([*matrix, *bias]), np.array_split(matrix, ranks)
    for share in (rng.uniform(0.2, 0.9), 1.5):
        outcome, scale = run(answer, shards, [bias] * ranks, [share * length] * ranks), min(share, 1)
        outcome.expect([(scale * shard, scale * bias) for shard in shards])


# Tensor parallelism and ring attention


@exercise(
    "With h = tanh(x @ a), db and the error signal of h need nothing from other ranks. Nor does da.",
    "All ranks used the same x, so each has a term of dx.",
)
def split_mlp_backward(answer: Any, rng: Rng) -> str:
    ranks, width = sizes(rng, 2, 2, 4)
    x, dy, a, b = normal(rng, *[(ranks, width)] * 2, (width, 4 * ranks + 1), (4 * ranks + 1, width))
    dz = dy @ b.T / np.cosh(x @ a) ** 2
    columns, rows = np.array_split(a, ranks, axis=1), np.array_split(b, ranks)
    das, dbs = np.array_split(x.T @ dz, ranks, axis=1), np.array_split(np.tanh(x @ a).T @ dy, ranks)
    outcome = run(answer, [dy] * ranks, [x] * ranks, columns, rows)
    return outcome.expect([(dz @ a.T, *pieces) for pieces in zip(das, dbs)]).within(
        bytes=16 * width * (ranks - 1)
    )


def _attention(reach: int, q: Array, k: Array, v: Array) -> Array:
    """Each query sees its own key, and ``reach`` before it."""
    visible = np.tri(len(q)) - np.tri(len(q), k=-reach - 1)
    powers = visible * np.exp(q @ k.T / np.sqrt(q.shape[1]))
    return powers / powers.sum(axis=1, keepdims=True) @ v


@exercise(
    "The halo is the last `reach` keys and values of the rank before. Rank 0 has none.",
    "Put the halo in front of your own keys. If it has n of them, query i sees key j where "
    "0 <= i + n - j <= reach.",
)
def window_attention(answer: Any, rng: Rng) -> str:
    ranks, reach, width = sizes(rng, 3, 2, 4)
    qkv = normal(rng, *[(ranks * (reach + 2) + 1, width)] * 3)
    outcome = run(answer, *[np.array_split(x, ranks) for x in qkv], [reach] * ranks, collectives=False)
    return outcome.expect(np.array_split(_attention(reach, *qkv), ranks)).within(bytes=16 * reach * width)


@exercise(
    "Follow the blocks on three ranks. Whose keys does rank 1 hold after one turn?",
    "Blocks travel towards higher ranks, so the one that arrives comes from a lower rank.",
)
def causal_ring(answer: Any, rng: Rng) -> str:
    ranks, block, width = sizes(rng, 3, 3, 5)
    qkv = normal(rng, *[(ranks * block, width)] * 3)
    outcome = run(answer, *[np.split(x, ranks) for x in qkv], collectives=False)
    outcome.expect(np.split(_attention(ranks * block, *qkv), ranks))
    return outcome.within(bytes=16 * block * width * (ranks - 1))


# Pipelines


@exercise(
    'Return a list of ("forward", i) and ("backward", i), as gpipe does. To see yours, plot its Timetable.',
    "The last stage needs no warm-up, and each earlier one needs one more forward pass than the next.",
    "Warm up with min(stages - stage - 1, micro_batches) passes. Forward i + warm_up precedes backward i.",
    trials=1,
)
def one_f_one_b(answer: Any, rng: Rng) -> None:
    for stages, count in [(2, 4), (4, 8), (4, 2), (3, 1), sizes(rng, 2, 1, 12)]:
        case = f"With stages={stages} and micro_batches={count}"
        orders = [answer(stage, stages, count) for stage in range(stages)]
        try:
            table = Timetable(lambda stage, *_, orders=orders: orders[stage], stages, count)
        except ValueError as refusal:
            raise Wrong(f"{case}: {refusal}") from None
        length, live = 3 * (count + stages - 1), [min(stages - stage, count) for stage in range(stages)]
        expect(table.chunks == 1, f"{case}, it names chunks, and 1F1B has none.")
        expect(table.length <= length, f"{case}, a step takes {table.length:g}, and GPipe's takes {length}.")
        expect(
            all(np.less_equal(table.live, live)),
            f"{case}, the stages have up to {table.live} micro-batches live, where {live} will do.",
        )


@exercise(
    "There are few enough ways to try them all: itertools.combinations(range(1, len(seconds)), stages - 1).",
    "np.split(seconds, cuts) gives the runs.",
)
def slowest_stage(answer: Any, rng: Rng) -> None:
    (stages,), (layers,) = sizes(rng, 1, 1, 5), sizes(rng, 1, 5, 12)
    seconds = rng.exponential(size=layers)
    ways = itertools.combinations(range(1, layers), stages - 1)
    best = min(np.add.reduceat(seconds, (0, *cuts)).max() for cuts in ways)
    expect_close("The slowest run's time", answer(seconds, stages), best)


@exercise(
    "A message does not say which micro-batch it is for. In which order does the last stage send them?",
    "Each error signal must meet the activations of its own micro-batch, and pop() takes the newest.",
)
def gpipe_stage(answer: Any, rng: Rng) -> None:
    stages, count, width = sizes(rng, 3, 2, 4)
    ws, xs = normal(rng, (stages, width, width), (count, 2, width))
    kept = list(itertools.accumulate(ws, lambda x, w: np.tanh(x @ w), initial=np.concatenate(xs)))
    dy, gradients = kept[-1], np.empty_like(ws)
    for i in reversed(range(stages)):
        dz = dy * (1 - kept[i + 1] ** 2)
        gradients[i], dy = kept[i].T @ dz, dz @ ws[i].T
    batches = [list(xs), *[[None] * count] * (stages - 1)]
    run(answer, list(ws), batches, collectives=False).expect(list(gradients))


# The project

RANKS, LIMIT = 1024, 16e9
MACHINE = CostModel(flop_rate=50e12, memory_bandwidth=1.5e12, bandwidth=25e9, latency=5e-6, trees=True)
#: How often an answer may price a plan for one brief, and the most stages times micro-batches.
PRICES, PIECES = 12, 16


@exercise(
    "A token costs 6 flop for each weight.",
    "The ranks together do ranks * flop_rate * utilization useful flop a second, and a day has 86,400.",
)
def training_days(answer: Any, rng: Rng) -> None:
    weights, tokens, rate, utilization = rng.uniform(0.5, 2, 4) * [1e10, 1e12, 1e14, 0.3]
    ranks = 2 ** int(rng.integers(6, 14))
    days = 6 * weights * tokens / (ranks * rate * utilization * 86400)
    expect_close("The number of days", answer(weights, tokens, ranks, rate, utilization), days)


@exercise(
    "Among which ranks does ZeRO divide a weight's optimizer state?",
    "Only among those that hold copies of that weight. How many copies of the pipeline are there?",
)
def state_bytes(answer: Any, rng: Rng) -> None:
    tensor, stages, copies = sizes(rng, 3, 2, 8)
    weights, ranks = rng.uniform(1e9, 1e11), tensor * stages * copies
    expected = 8 * weights / (tensor * stages) + 8 * weights / ranks
    expect_close("The count of bytes", answer(weights, ranks, tensor, stages), expected)


class _Brief:
    """A batch of ``samples`` sequences of ``length`` tokens, for the project's GPT."""

    def __init__(self, samples: int, length: int) -> None:
        self.gpt = zoo.gpt(vocab_size=32768, width=12288, depth=2, num_heads=96, length=length)
        self.batch, self.calls = self.gpt.random_batch(samples), 0
        self.name = f"For {samples:,} samples of length {length:,}"

    def estimate(self, micro_batches: int = 1, recompute: bool = False, **fields: Any) -> Trace:
        strategy = ParallelStrategy(**fields)
        planner = self.gpt.planner(micro_batches=micro_batches, recompute=recompute)
        pieces = micro_batches * strategy.groups("pipeline")
        expect(pieces <= PIECES, f"Stages times micro-batches may be at most {PIECES}, not {pieces}.")
        return planner.estimate(self.batch, MACHINE, strategy, ranks=RANKS, optimizer=Adam())

    def price(self, **plan: Any) -> Trace:
        self.calls += 1
        expect(self.calls <= PRICES, f"{self.name}, price was called more than {PRICES} times.")
        return self.estimate(**plan)


@exercise(
    "No rank should idle, so each sample needs at least 1024 / samples ranks.",
    "Even with samples for all, a few tensor groups pay. Beyond 16 of them, cut the positions instead.",
    "With one micro-batch, ZeRO-2 sends no more than ZeRO-1 and holds less.",
    trials=1,
)
def plan_run(answer: Any, rng: Rng) -> str:
    remarks, half = [], int(rng.integers(1, 3))
    for samples, length, tensor, sequence in [
        (1024 // half, 2048, 4, 1),
        (64 // half, 2048, 16, half),
        (8 * half, 65536 // half, 16, 8 // half),
    ]:
        brief = _Brief(samples, length)
        plan = answer(brief.price, samples, length)
        expect(isinstance(plan, dict), f'A plan is a dict, such as {{"zero_stage": 1}}, not {plan!r}.')
        try:
            trace = brief.estimate(**plan)
        except (TypeError, ValueError) as refusal:
            raise Wrong(f"{brief.name}, the plan {plan} is refused: {refusal}") from None
        good = brief.estimate(tensor_groups=tensor, sequence_groups=sequence, zero_stage=2).seconds
        found = (
            f"{brief.name}, {plan} needs {trace.peak_memory / 1e9:.1f} GB and {trace.seconds:.2f} s a step."
        )
        expect(trace.peak_memory <= LIMIT, f"{found} The limit is {LIMIT / 1e9:g} GB.\n{trace.by_kind()}")
        expect(trace.seconds <= 1.15 * good, f"{found} It fits, but {good:.2f} s is possible.")
        remarks.append(f"{found} A good plan takes {good:.2f} s.")
    return "\n".join(remarks)
