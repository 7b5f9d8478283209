"""Inference on a depthwise convolution and its neighbours, a band of rows at a time.

The tensors on either side of a depthwise convolution are the largest in a mobile network, and each entry is
in only a few products. Here they are never whole. Each thread has a ring of the rows that its next windows
read, which stays in its cache. Rows that two threads need are computed by both.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import prod
from typing import Any

import numpy as np

from lbref import ops
from lbref.backend import Buffers, Call, Kernel, Problem, Spec, Unsupported
from lbref.backend.base import op_types

from ...gemm.macrokernel import Epilogue
from ...gemm.partition import blocks, threads_for
from ...jit.unrolled import Step, program
from ...memory import Workspace, per_thread
from ...twins import twins
from ..affine import X
from ..passes import Product
from .depthwise import SlidingProduct
from .im2col import Slab
from .implicit_gemm import CachedProduct
from .kernels import Convolution

#: About how many floats of the depthwise convolution's input make a band.
BAND = 1 << 15
#: A kernel with more entries would leave the cache between bands. An image with fewer has too few rows.
LARGEST_KERNEL, LEAST_POSITIONS = 1 << 16, 128


class Stage(Convolution):
    """One convolution and its epilogue. Its product can compute any run of rows."""

    product: Any

    def plan_forward(self, epilogue: Epilogue) -> Product:
        if self.shape.kernel.size > LARGEST_KERNEL:
            raise Unsupported("a kernel is too large to stay in the cache")
        if self.shape.pointwise:
            return CachedProduct(self.shape, False, epilogue.activation)
        product = super().plan_forward(epilogue)
        if not isinstance(product, CachedProduct | SlidingProduct):
            raise Unsupported(f"{product.name} does not go by rows")
        return product


@twins.of(ops.Convolution, (ops.Convolution, ops.Normalize, ops.Formula), ..., priority=-1)
class Bands(Kernel):
    """A convolution, a depthwise one and a 1 x 1 one, each with its epilogue. One end may be missing."""

    def __init__(self, problem: Problem, backend: Any) -> None:
        super().__init__(problem, backend)
        starts = [i for i, kind in enumerate(op_types(self.op)) if kind is ops.Convolution]
        if problem.training or len(starts) not in (2, 3) or any(self.op.links[i] for i in starts):
            raise Unsupported("only inference on two or three convolutions goes by bands")
        self.stages: list[Stage] = []
        #: For each stage, where its inputs are among the chain's. None stands for the stage before.
        self.positions: list[Sequence[Any]] = []
        for start, stop in itertools.pairwise([*starts, len(self.op.ops)]):
            self._add_stage(slice(start, stop))
        sliding = [i for i, stage in enumerate(self.stages) if isinstance(stage.product, SlidingProduct)]
        if sliding not in ([0], [1]) or [s.shape.pointwise for s in self.stages[sliding[0] + 1 :]] not in (
            [],
            [True],
        ):
            raise Unsupported("one must be depthwise, and only a 1 x 1 convolution may follow it")
        (self.middle,) = sliding
        self.shape = self.stages[self.middle].shape
        if len(self.shape.window) < 2 or prod(self.shape.window.inputs) < LEAST_POSITIONS:
            raise Unsupported("a sample has too few rows")
        self.outputs = self.stages[-1].outputs
        self.name = f"bands of {', '.join(stage.name for stage in self.stages)}"
        self._plan_memory()

    def _add_stage(self, run: slice) -> None:
        chain = ops.Chain(self.op.ops[run], self.op.arities[run], self.op.links[run])
        positions = chain.join(self.op.split(range(len(self.inputs)))[run])
        specs = [self.stages[-1].outputs[0] if i is None else self.inputs[i] for i in positions]
        stage = Stage(Problem.of(chain, specs, training=False), self.backend)
        for i, spec in zip(positions, stage.inputs):
            if i is not None:
                self.inputs[i] = spec
        self.stages.append(stage)
        self.positions.append(positions)

    def _plan_memory(self) -> None:
        shape, axis = self.shape, self.shape.window[0]
        self.threads = threads_for(4 * sum(stage.shape.multiplications for stage in self.stages))
        #: The most rows of a band, on the output's side.
        self.band = min(
            max(BAND // (shape.x.size // shape.batch // axis.inputs * axis.stride), 1), axis.outputs
        )
        self.ring = min((self.band - 1) * axis.stride + axis.span, axis.inputs)
        rows = self.ring * self.middle, self.band * (self.middle < len(self.stages) - 1)
        buffers = [
            Spec((1, shape.channels, count, *tensor.shape[3:]), np.float32).channels_last()
            for count, tensor in zip(rows, (shape.x, shape.y))
        ]
        slab = Slab(range(1), range(self.ring))
        padded = self.stages[0].product.im2col.room(slab).nbytes if self.middle else 0
        self.workspace = Workspace(*buffers, Spec((padded,), np.uint8))
        self.forward_scratch = {"bands": per_thread(self.threads, self.workspace.spec)}

    def forward(self, buffers: Buffers) -> list[Call]:
        calls, operands = [], []
        for number, (stage, positions) in enumerate(zip(self.stages, self.positions)):
            own = _part(buffers, number, positions)
            weights, bias, more = stage.folded(own)
            operands.append((weights, bias, None if stage.addend is None else own.inputs[stage.addend]))
            calls += more
        ends, height = (buffers.inputs[X], buffers.outputs[0]), self.shape.window[0].outputs
        every = self.shape.batch * height
        shares = []
        for run, scratch in zip(blocks(every, every, parts=self.threads), buffers.scratch["bands"]):
            memory, steps = self.workspace.split(scratch), list[Step]()
            for n, rows in _pieces(run, height):
                steps += self._steps(n, rows, ends, operands, memory)
            shares.append(steps)
        return [*calls, program(shares)]

    def _steps(self, n: int, rows: range, ends: Any, operands: Any, memory: Any) -> Iterator[Step]:
        """For some rows of the output of sample n."""
        (x, y), (ring, result, padded), axis = ends, memory, self.shape.window[0]
        products, sample, made = [stage.product for stage in self.stages], range(n, n + 1), 0
        lines = prod(self.shape.window.outputs[1:-1])  # in a row

        def given(stage: int, slab: Slab) -> tuple[Any, ...]:
            weights, bias, addend = operands[stage]
            return weights, bias, None if addend is None else slab.of(addend)

        for band in blocks(len(rows), self.band):
            slab = Slab(sample, rows[band.start : band.stop])
            if self.middle:
                first, stop = axis.input_range(slab.rows.start, slab.rows.stop)
                for turn, new in _pieces(range(max(first, made), min(stop, axis.inputs)), self.ring):
                    made = turn * self.ring + new.stop
                    own = Slab(sample, range(made - len(new), made))
                    yield from products[0].steps(x, own, Slab(range(1), new).of(ring), *given(0, own), padded)
            target = result[:, :, : len(band)] if result.size else slab.of(y)
            start = (n * axis.outputs + slab.rows.start) * lines
            where = range(start, start + len(band) * lines), range(self.shape.channels)
            turns = self.ring * prod(self.shape.window.inputs[1:-1]) * self.middle
            source = ring if self.middle else x
            yield products[self.middle].convolve(target, source, *given(self.middle, slab), *where, turns)
            if result.size:
                whole = Slab(range(1), range(len(band)))
                yield from products[-1].steps(target, whole, slab.of(y), *given(-1, slab), padded)


def _pieces(run: range, period: int) -> Iterator[tuple[int, range]]:
    """``run`` cut at each multiple of ``period``: that multiple, and the piece counted from there."""
    for turn in range(run.start // period, -(-run.stop // period)) if run else ():
        yield turn, range(max(run.start - turn * period, 0), min(run.stop - turn * period, period))


def _part(buffers: Buffers, stage: int, positions: Sequence[Any]) -> Buffers:
    """One stage's inputs. Its packed weights are its own, since all stages need theirs at once."""
    shared: Any = buffers.shared_pack
    return replace(
        buffers,
        inputs=[None if i is None else buffers.inputs[i] for i in positions],
        weights={own: buffers.weights[i] for own, i in enumerate(positions) if i in buffers.weights},
        gathered=[own for own, i in enumerate(positions) if i in buffers.gathered],
        shared_pack=shared and (lambda key, make: shared((stage, key), make)),
    )
