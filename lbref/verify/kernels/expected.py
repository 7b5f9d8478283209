"""What a kernel should give: the reference's results in float64, and a bound for each."""

from collections.abc import Collection, Mapping, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np

from ... import ops
from ...backend import Problem, Spec
from ...backend.base import op_types
from ...ops import Array, Op
from ...ops.base import as_tuple, shapes_of
from ...ops.calls import prepare
from ..foreign.op import Foreign
from ..report.checks import Check
from .tolerance import (
    EPS,
    HALVES,
    ErrorModel,
    jitter,
    jitter_input,
    jitter_saved,
    largest,
    rounded,
    terms_summed,
)

#: One entry's sensitivity may come out small by luck, so a failure is tried again with more trials.
TRIALS = 2, 4, 8, 16
LOOSE = "the bound is so loose that zeros would pass: on these inputs, rounding outweighs the result"


def is_real(x: Any) -> bool:
    return x is not None and x.dtype.kind == "f"


def widen(x: Any) -> Any:
    """A copy, in float64 if it holds floats."""
    return x if x is None else np.array(x, np.float64 if is_real(x) else None)


def output_names(op: Op, count: int) -> tuple[str, ...]:
    numbered = ("y", *[f"y{i}" for i in range(1, count)])
    return (*op.output_names, *numbered[len(op.output_names) :])[:count]


def tracks_statistics(op: Any) -> bool:
    """Running statistics go in and come out beside the op's real work, and carry no gradient either way."""
    return any(issubclass(kind, ops.BatchNormalization) for kind in op_types(op))


def variables(op: Any, names: Sequence[str], inputs: Sequence[Any]) -> dict[str, Array]:
    """The inputs that have gradients, by name."""
    statistics = [name for name in names if name.startswith("running_") and tracks_statistics(op)]
    return {name: x for name, x in zip(names, inputs) if is_real(x) and name not in statistics}


def generator(seed: int) -> np.random.Generator:
    """Not ``default_rng(seed)``, which may have drawn the inputs: a dy equal to x cancels in a batch norm."""
    return np.random.Generator(np.random.SFC64(seed))


def upstream(op: Op, outputs: Sequence[Array], rng: np.random.Generator) -> list[Any]:
    """A random gradient for each output that carries one. All ones would hide whatever sums to zero."""
    detached = op.detached if isinstance(op, Foreign) else range(1, len(outputs) * tracks_statistics(op))
    return [
        # Drawn in float32, so that every dtype is given the very same values.
        widen(rng.standard_normal(y.shape, np.float32)) if is_real(y) and i not in detached else None
        for i, y in enumerate(outputs)
    ]


def gradients(op: Op, saved: Any, outputs: Sequence[Array], dys: Sequence[Any], count: int) -> list[Any]:
    """``op.backward``, with zeros for the absent ``dys`` and one result for each of ``count`` inputs."""
    filled = [np.zeros(y.shape) if dy is None else dy.copy() for y, dy in zip(outputs, dys)]
    return [*as_tuple(op.backward(saved, *filled)), *[None] * count][:count]


class Expected:
    """The results of ``op`` on checked ``inputs``, by name: "y" for an output, "dx" for a gradient.

    ``formats`` has the dtype that a kernel is given each input in, where the arrays do not say so.
    ``constants`` are the inputs whose gradients are not wanted.
    """

    def __init__(
        self,
        op: Op,
        inputs: Sequence[Any],
        training: bool = True,
        seed: int = 0,
        formats: Mapping[str, str] | None = None,
        constants: Collection[str] = (),
    ) -> None:
        self.op, self.seed, self.formats, self.constants = op, seed, formats or {}, constants
        self.input_names = op.input_names(len(inputs))
        self.inputs, self.storage = list(inputs), None
        if narrowest := max(self.formats.values(), key=EPS.__getitem__, default=None):
            self.storage = narrowest if narrowest in HALVES else None
            held = "float64" if narrowest == "float64" else "float32"
            for i, name in enumerate(self.input_names):
                if name in self.formats:
                    self.inputs[i] = rounded(rounded(inputs[i], self.formats[name]), held)
        self.dtype = np.result_type(*[x.dtype for x in self.inputs if is_real(x)] or ["float32"])
        self.variables = [k for k in variables(op, self.input_names, self.inputs) if k not in constants]
        outputs, self._saved = op.compute(*map(widen, self.inputs))
        self.outputs = [np.array(y) for y in as_tuple(outputs)]
        self.output_names = output_names(op, len(self.outputs))
        self.training = training and op.differentiable and bool(self.variables)
        self.dys: list[Any] = [None] * len(self.outputs)
        if self.training:
            dys = upstream(op, self.outputs, generator(seed))
            self.dys = [widen(rounded(dy, self.storage)) for dy in dys] if self.storage else dys
            self.training = any(dy is not None for dy in dys)
        self._terms = terms_summed(op, shapes_of(inputs), shapes_of(self.outputs))
        self._cache: dict[Any, Any] = {}

    def on(self, inputs: Sequence[Any], training: bool = True) -> "Expected":
        """The same for other inputs."""
        inputs = inputs if isinstance(self.op, Foreign) else prepare(self.op, inputs)
        return Expected(self.op, inputs, training and self.training, self.seed, self.formats, self.constants)

    def model(self, *kernel: Any) -> ErrorModel:
        return ErrorModel.of(self.dtype, self.op, *kernel, storage=self.storage)

    def problem(self) -> Problem:
        """The whole problem, row-major, with every gradient wanted."""
        if isinstance(self.op, Foreign):
            dtypes: Any = tuple(self.dtype if is_real(y) else y.dtype for y in self.outputs)
        else:
            dtypes = self.op.output_dtypes(*[x if x is None else x.dtype for x in self.inputs])
        dtypes = dtypes if isinstance(dtypes, tuple) else (dtypes,) * len(self.outputs)
        seeded = tuple(dy is not None for dy in self.dys)
        results = self.results(self.dys)
        return Problem(
            self.op,
            tuple(x if x is None else Spec(x.shape, x.dtype) for x in self.inputs),
            tuple(Spec(y.shape, dtype) for y, dtype in zip(self.outputs, dtypes)),
            tuple(f"d{name}" in results for name in self.input_names),
            seeded,
        )

    def seeds(self, problem: Problem, model: ErrorModel) -> list[Any]:
        """The upstream gradients for a kernel: 0 where rounding alone could flip a fused ReLU."""
        key = problem.seeded, model
        if key not in self._cache:
            dys = [dy if flag else None for dy, flag in zip(self.dys, problem.seeded)]
            op = self.op
            if isinstance(op, ops.Chain) and isinstance(op.ops[-1], ops.Relu) and dys[0] is not None:
                head = ops.Chain(op.ops[:-1], op.arities[:-1], op.links[:-1])
                before = as_tuple(head.compute(*map(widen, self.inputs))[0])[0]
                doubt = self.bound("y", [None] * len(dys), model)
                dys[0] = np.where(np.abs(before) <= doubt, 0, dys[0])
            self._cache[key] = dys
        return self._cache[key]

    def results(self, dys: list[Any]) -> dict[str, Array]:
        """Outputs and gradients."""
        key = tuple(map(id, dys))
        if key not in self._cache:
            self._cache[key] = dict(zip(self.output_names, self.outputs))
            if any(dy is not None for dy in dys):
                if self._saved is None:
                    self._saved = self.op.compute(*map(widen, self.inputs))[1]
                saved, self._saved = self._saved, None  # backward may ruin it
                self._cache[key] |= self._gradients(saved, dys)
        return self._cache[key]

    def _gradients(self, saved: Any, dys: list[Any]) -> dict[str, Array]:
        dxs = zip(self.input_names, gradients(self.op, saved, self.outputs, dys, len(self.inputs)))
        return {f"d{name}": np.asarray(dx) for name, dx in dxs if name in self.variables and dx is not None}

    def _jittered(self, dys: list[Any], eps: float, trial: int) -> dict[str, Array]:
        """The results, if the inputs and what is saved for backward move by a rounding of size ``eps``."""
        # In half precision whole numbers are nothing special, and a kink at one loosens only its own entry.
        move = partial(jitter if self.storage else jitter_input, eps=eps, trial=trial)
        inputs = [
            move(widen(x)) if name in self.variables else jitter_input(widen(x), eps, trial)
            for name, x in zip(self.input_names, self.inputs)
        ]
        outputs, saved = self.op.compute(*inputs)
        results = dict(zip(self.output_names, map(np.array, as_tuple(outputs))))
        if all(dy is None for dy in dys):
            return results
        if isinstance(self.op, Foreign):
            saved = saved.moved(move)
        elif isinstance(self.op, ops.CheckedOp):  # a user's op may compare what it saved
            saved = jitter_saved(saved, eps, trial)
        return results | self._gradients(saved, [jitter(dy, eps, trial) for dy in dys])

    def sensitivity(self, name: str, dys: list[Any], eps: float, trials: int) -> Any:
        """How far a result moves at most in so many trials: in half precision each entry, or else any."""
        done = self._cache.setdefault(("moved", *map(id, dys), eps), [])
        exact = self.results(dys)
        while len(done) < trials:
            with np.errstate(all="ignore"):
                results = self._jittered(dys, eps, len(done))
                moved = {k: results[k] - y for k, y in exact.items() if is_real(y)}
                measure = _magnitudes if self.storage else largest
                done.append({k: measure(change) for k, change in moved.items()})
        return reduce(np.maximum, [trial[name] for trial in done[:trials]])

    def bound(self, name: str, dys: list[Any], model: ErrorModel, trials: int = 0) -> Any:
        exact = self.results(dys)[name]
        if not is_real(exact):
            return float(np.ceil(model.error_bound * largest(exact)))
        # With few entries, one trial may miss by luck.
        moved = self.sensitivity(name, dys, model.eps, trials or (1 if exact.size > 16 else 4))
        if name == "y" and isinstance(self.op, ops.SoftmaxCrossEntropy):
            moved = (
                moved + model.operand_eps
            )  # a sure answer's loss is the log of a sum that was rounded near 1
        terms = self._terms / max(exact.size, 1)
        if isinstance(self.op, Foreign):  # it declares no axes, so any of them may be summed
            terms = max(terms, *[n for x in self.inputs for n in x.shape], 1)
            # A gradient that cancels to 0, like a bias's before a batch norm, has no size of its own.
            others = [x for key, x in self.results(dys).items() if key not in self.output_names]
            if name not in self.output_names and largest(exact) <= 1e-13 * (
                size := max(map(largest, others))
            ):
                moved = moved + model.eps * size
        if self.storage and exact.size:
            return model.bounds(exact, terms, moved, name not in self.output_names)
        return model.bound(largest(exact), terms, largest(np.asarray(moved)))

    def judge(self, name: str, got: Any, dys: list[Any], model: ErrorModel, onto: Any = None) -> Check:
        """Hold one of a kernel's results to the reference, which is first added to ``onto`` if given."""
        exact = self.results(dys)[name]
        for trials in TRIALS if self.storage else [0]:
            bound = self.bound(name, dys, model, trials)
            if onto is not None:
                return Check.of(name, got, exact + onto, bound + model.bound(largest(onto), 1, 0))
            check = Check.of(name, got, exact, bound)
            if check.passed or not check.margin > trials / 32:  # or so far off that no trial would excuse it
                break
        check.bounds = bound if np.ndim(bound) else None
        # Unless the answer is 0 but for float64's own rounding, as for a bias in front of a softmax.
        real = largest(exact) > 1e3 * EPS["float64"] / model.eps * np.max(bound)
        if check.passed and real and np.all(np.abs(exact) <= bound):
            check.note = LOOSE
        return check


def _magnitudes(x: Array) -> Array:
    return np.nan_to_num(np.abs(x, dtype=np.float32), posinf=0)
