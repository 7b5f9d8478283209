"""A layer is a plain description: parents, settings and weights. It belongs to no model."""

import hashlib
import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np

from .. import ops
from ..ops import Array, Op, Shape
from ..ops.base import require
from ..pytorch_names import explains_keywords
from .ancestors import LISTED, Ancestors
from .graph import Graph, Tensor, blame
from .initializers import Fans, Initializer, as_initializer
from .operators import Operators
from .signatures import is_operand, require_flags, spelled_out
from .strategy import ParallelStrategy, with_layout

Dims = tuple[int | None, ...]  # a sample's shape; None leaves an axis free


@dataclass(frozen=True, eq=False)
class Weight:
    """One array of parameters, described. Layers that hold the same ``Weight`` share the array."""

    shape: Shape
    initializer: Initializer
    fans: Fans
    trainable: bool

    def initial(self, seed: int, key: str) -> Array:
        return self.initializer(np.random.default_rng([seed, stream(key)]), self.shape, self.fans)


def stream(name: str) -> int:
    """A name as 63 bits, the same in every process, which give it random numbers of its own."""
    return int.from_bytes(hashlib.sha256(name.encode()).digest()[:8]) >> 1


def real_dtype(dtype: Any) -> np.dtype:
    if dtype is None or dtype == "bfloat16" or np.dtype(dtype) not in (np.float32, np.float64):
        raise ValueError(f'dtype must be "float32" or "float64", got {dtype!r}')
    return np.dtype(dtype)


@dataclass
class Lowering:
    """What a layer sees while it turns itself into ops."""

    graph: Graph
    name: str
    batch: int
    dtype: np.dtype
    weight: Callable[[str], Any]  # the tensor under one of the layer's keys; None if it has no such key
    update: Callable[[str, Tensor], None]  # sets the next value of a running statistic
    training: bool = True
    frozen: bool = False
    backend: Any = None
    int8: Any = None  # the ranges of an LSTM's input and hidden state, if it is to compute in int8

    def outputs(self, op: Op, *inputs: Any) -> tuple[Tensor, ...]:
        return self.graph.add_in(self.dtype, op, *inputs, layer=self.name, backend=self.backend)

    def __call__(self, op: Op, *inputs: Any) -> Tensor:
        return self.outputs(op, *inputs)[0]

    def cast(self, x: Tensor, dtype: Any) -> Tensor:
        return (
            x if x.dtype == dtype else self.graph.add(ops.Cast(np.dtype(dtype).name), x, layer=self.name)[0]
        )

    def dropout(self, x: Tensor, keep_prob: float, place: str = "") -> Tensor:
        if not self.training or keep_prob == 1:
            return self(ops.Identity(), x)
        mask = self(ops.DropoutMask(keep_prob, stream(self.name + place), x.shape), self.graph.counter)
        return self(ops.Dropout(keep_prob), x, mask)


@explains_keywords
class Layer(Operators):
    """A node of a network. Every layer takes these keywords:

    name
        Its key in results, and the prefix of its weights' keys. Without one, a model numbers it.
    weights
        For any of its weights' keys: an initializer, a number, an array, or ``other.weights[key]`` to tie
        the two. Another layer in place of the dict shares all of that layer's weights.
    parallel_strategy, dtype, backend
        Where they differ from the model's. Conversions are inserted.
    data_layout
        "model_parallel" is LBANN's name for a strategy with ``replications=1``.

    A subclass declares itself by its constructor. Arguments annotated as ``Layer`` are its operands, in
    that order. The others are its settings, which it keeps under the same names, on its op or on itself.
    """

    #: The one op that a simple layer applies to its parents and then its weights.
    op: Any
    #: Stand-ins for a free axis, by the number of such axes. A dim that differs between the two is free too.
    probes: ClassVar[Mapping[int, tuple[int, int]]] = {}
    #: The layer's own ops, in training on two samples. An input or a further output has none.
    sketch = Graph()
    #: Where the batch axis stands in the arrays that a model takes or returns for this layer.
    batch_axis = 0
    #: Arguments that are only another way to give a setting.
    shorthands: ClassVar[tuple[str, ...]] = ("hint_layer",)
    #: It is only a description, so ranks that are threads of one process need no copies of it.
    shared_between_threads = True
    #: What ``help`` shows as the constructor's arguments.
    __signature__: ClassVar[inspect.Signature]

    def __init_subclass__(cls) -> None:
        cls.__signature__ = spelled_out(cls.__mro__[: cls.__mro__.index(Layer) + 1])

    def __new__(cls, *arguments: Any, **keywords: Any) -> Self:
        require_flags(cls, arguments, keywords)
        return super().__new__(cls)

    def __init__(
        self,
        *operands: "Layer | None",
        name: str | None = None,
        weights: "Mapping[str, Any] | Layer | None" = None,
        parallel_strategy: ParallelStrategy | Mapping[str, int] | None = None,
        dtype: Any = None,
        backend: Any = None,
        data_layout: str = "data_parallel",
    ) -> None:
        if name is not None and (not isinstance(name, str) or not name):
            raise TypeError(f"a layer's name must be a non-empty string, got {name!r}")
        self.name, self.backend = name, backend
        #: The parents by position, with None for an optional one that was not given.
        self.operands: tuple[Any, ...] = operands
        self.weights: dict[str, Weight] = {}
        #: The keys of the weights that another layer declared.
        self.borrowed: set[str] = set()
        #: Layers for further outputs, such as a final state.
        self.parts: dict[str, Part] = {}
        self._given = dict(weights.weights if isinstance(weights, Layer) else weights or {})
        with blame(name or type(self).__name__):
            for operand in operands:
                if not isinstance(operand, Layer | None):
                    raise TypeError(f"a parent must be a layer, got {type(operand).__name__}")
            self.parallel_strategy = with_layout(as_strategy(parallel_strategy), data_layout)
            self.dtype = None if dtype is None else real_dtype(dtype)
            self.setup()
            require(not self._given, f"it has weights {list(self.weights)}, not {list(self._given)}")
            self.output_types = self._probe()
        #: The shape of one sample of the output.
        self.dims: Dims = self.output_types[0][0]

    def setup(self) -> None:
        """Check the settings, and ``declare`` the weights."""

    def lower(self, emit: Lowering, *parents: Any) -> Tensor | tuple[Tensor, ...]:
        """Emit the layer's ops on its parents' tensors, and return its outputs."""
        return emit(self.op, *parents, *map(emit.weight, self.weights))

    def declare(
        self, key: str, shape: Shape, default: Any, fans: Fans = (1, 1), trainable: bool = True
    ) -> None:
        given = self._given.pop(key, default)
        if isinstance(given, Weight):
            require(given.shape == shape, f"{key} must have shape {shape}, but is tied to {given.shape}")
            self.borrowed.add(key)
        else:
            given = Weight(shape, as_initializer(given, shape, key), fans, trainable)
        self.weights[key] = given

    def fixed_dims(self, part: slice = slice(None)) -> Shape:
        """Those dims of the first parent on which the shape of a weight depends."""
        dims = self.operands[0].dims
        require(None not in dims[part], f"its weights cannot depend on a free axis of the input dims {dims}")
        return dims[part]

    @property
    def parents(self) -> tuple["Layer", ...]:
        return tuple(operand for operand in self.operands if operand is not None)

    @property
    def integer(self) -> bool:
        """Whether its output holds integers."""
        return self.output_types[0][1].kind != "f"

    @property
    def kind(self) -> str:
        """The class's name in snake case, from which a model names an unnamed layer."""
        return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", type(self).__name__).lower()

    @classmethod
    def arguments(cls) -> tuple[dict[str, inspect.Parameter], dict[str, inspect.Parameter]]:
        """The constructor's operands and its settings, with those that it passes on to its base class."""
        others = {*cls.shorthands, *inspect.signature(Layer.__init__).parameters}
        kept = [p for p in inspect.signature(cls).parameters.values() if p.name not in others]
        return (
            {p.name: p for p in kept if is_operand(p)},
            {p.name: p for p in kept if not is_operand(p) and p.kind is not p.VAR_KEYWORD},
        )

    def settings(self) -> dict[str, Any]:
        """The constructor's arguments, other than operands and the keywords that every layer takes."""
        op = vars(self.op) if hasattr(self, "op") else {}
        return {name: op[name] if name in op else getattr(self, name) for name in self.arguments()[1]}

    @classmethod
    def rebuild(cls, operands: Sequence["Layer | None"], settings: Mapping[str, Any], **options: Any) -> Self:
        """A layer from the ``operands`` and ``settings()`` of another."""
        parents, known = cls.arguments()
        require(settings.keys() <= known.keys(), f"it has settings {list(known)}, not {list(settings)}")
        if any(p.kind is p.VAR_POSITIONAL for p in parents.values()):
            before = [name for name, p in known.items() if p.kind is p.POSITIONAL_OR_KEYWORD]
            after = {name: value for name, value in settings.items() if name not in before}
            return cls(*[settings[name] for name in before], *operands, **after, **options)
        fits = all(operand is None for operand in operands[len(parents) :])
        require(fits, f"it takes {len(parents)} parents, got {len(operands)}")
        return cls(**dict(zip(parents, operands)), **settings, **options)  # type: ignore[arg-type]

    def __getstate__(self) -> tuple[Any, ...]:
        return LISTED, Ancestors(self), vars(self)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        vars(self).update(state[-1])

    def _probe(self) -> list[tuple[Dims, np.dtype]]:
        """Lower the layer on its own, so that the ops' shape rules give its dims and catch mistakes now."""
        free = max((parent.dims.count(None) for parent in self.parents), default=0)
        small, large = self.probes.get(min(free, 2), (5040, 10080))
        self.sketch, first = self._lower_alone(small)
        second = self._lower_alone(large)[1] if free else first
        return [
            (tuple(a if a == b else None for a, b in zip(one.shape[1:], other.shape[1:])), one.dtype)
            for one, other in zip(first, second)
        ]

    def _lower_alone(self, free_size: int) -> tuple[Graph, tuple[Tensor, ...]]:
        real, batch = np.dtype(np.float64), 2
        parents = [
            None if p is None else Tensor("", (batch, *fill(p.dims, free_size)), p.output_types[0][1])
            for p in self.operands
        ]
        weights = {key: Tensor(key, weight.shape, real) for key, weight in self.weights.items()}
        graph = Graph(inputs={str(i): x for i, x in enumerate(parents) if x}, weights=weights)
        outputs = self.lower(
            Lowering(graph, "", batch, real, weights.get, graph.updates.__setitem__), *parents
        )
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        for y in outputs:
            require(y.shape[:1] == (batch,), f"an output must start with the batch axis, got shape {y.shape}")
            require(0 not in y.shape, f"the output dims {y.shape[1:]} would be empty")
        graph.results = dict(enumerate(outputs))
        return graph, outputs

    def __getitem__(self, index: Any) -> "Layer":
        from .shapes import subscript

        return subscript(self, index)

    #: Python would otherwise iterate by indexing.
    __iter__ = None

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name + ' ' if self.name else ''}{format_dims(self.dims)}>"


class Part(Layer):
    """A further output of a layer, named ``<layer>.<suffix>``."""

    def __init__(self, whole: Layer, suffix: str, index: int) -> None:
        self.suffix, self.index = suffix, index
        super().__init__(whole, name=whole.name and f"{whole.name}.{suffix}")
        whole.parts[suffix] = self

    def _probe(self) -> list[tuple[Dims, np.dtype]]:
        return [self.operands[0].output_types[self.index]]


def as_strategy(given: Any) -> ParallelStrategy | None:
    if not isinstance(given, ParallelStrategy | Mapping | None):
        raise TypeError(f"parallel_strategy must be a ParallelStrategy, got {given!r}")
    return ParallelStrategy(**given) if isinstance(given, Mapping) else given


def fill(dims: Dims, free_size: int) -> Shape:
    return tuple(free_size if size is None else size for size in dims)


def format_dims(dims: Dims) -> str:
    return "x".join("*" if size is None else str(size) for size in dims) or "scalar"
