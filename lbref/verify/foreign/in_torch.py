"""PyTorch as a ``Library``."""

import contextlib
from collections.abc import Collection, Iterator
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ...ops import Array, Shape
from .forms import Form
from .library import Library, Move, Pullback, Tensors

NARROW = torch.float32, torch.float16, torch.bfloat16
#: These make accumulators. Other constants, such as a table of angles, keep the dtype that was written.
ALLOCATORS = "empty", "empty_strided", "zeros", "ones", "full"


class InFloat64(TorchDispatchMode):
    """Whatever is computed from a float64 tensor stays float64, in spite of ``x.float()`` or a closure."""

    widened = False

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # which would take seconds to import. Nothing is compiled under this mode

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        operands = [x for arg in args for x in (arg if isinstance(arg, list) else [arg])]
        dtypes = {x.dtype for x in operands if isinstance(x, torch.Tensor)}
        allocates = operator.overloadpacket.__name__ in ALLOCATORS
        if not allocates and torch.float64 not in dtypes:
            return operator(*args, **kwargs)
        if (kwargs.get("dtype") or (allocates and torch.get_default_dtype())) in NARROW:
            kwargs["dtype"], self.widened = torch.float64, True
        if not dtypes.isdisjoint(NARROW):
            targets = [parameter.alias_info is not None for parameter in operator._schema.arguments]
            args = [arg if target else self._widen(arg) for arg, target in zip(args, targets)]
        return operator(*args, **kwargs)

    def _widen(self, x: Any) -> Any:
        if isinstance(x, list):
            return list(map(self._widen, x))
        if isinstance(x, torch.Tensor) and x.dtype in NARROW:
            x, self.widened = x.double(), True
        return x


def state_of(captured: dict[str, Any]) -> dict[str, Any]:
    """The parameters and buffers of the modules among ``captured``."""
    modules = {name: m for name, m in captured.items() if isinstance(m, torch.nn.Module)}
    return {
        f"{prefix}.{name}" if len(modules) > 1 else name: tensor
        for prefix, module in modules.items()
        for name, tensor in (*module.named_parameters(), *module.named_buffers())
    }


class Autograd(Library):
    name = "torch"

    @staticmethod
    def form(x: Any) -> Form:
        return Form.of(str(x.dtype).removeprefix("torch."), tuple(x.shape), x.stride(), x.device)

    @staticmethod
    def spelled(array: str, shape: Shape, form: Form, variable: bool) -> str:
        device = f', device="{form.device}"' if form.device and form.device.type != "cpu" else ""
        text = f"torch.tensor({array}, dtype=torch.{form.dtype}{device})"
        if form.layout:
            strides = form.without_broadcasts().strides(shape)
            text = f"torch.empty_strided({shape}, {strides}, dtype=torch.{form.dtype}{device}).copy_({text})"
        return text + ".requires_grad_()" * variable

    def tensor(self, x: Array, form: Form) -> Any:
        dtype, device = (
            getattr(torch, form.dtype),
            form.device if isinstance(form.device, torch.device) else None,
        )
        with torch.inference_mode(False):
            values = torch.from_numpy(np.array(x, order="C")).to(device, dtype)
            if not form.layout:
                return values
            memory = values.new_full([form.extent(x.shape)], np.nan if dtype.is_floating_point else 0)
            view = memory.as_strided(x.shape, form.strides(x.shape))
            once = tuple(slice(None if stride else 1) for stride in view.stride())
            view[once] = values[once]
            return view.detach()

    def carries_gradient(self, y: Any) -> bool:
        return getattr(y, "requires_grad", False)

    def vjp(self, tensors: Tensors, wanted: Collection[str]) -> tuple[Tensors, Pullback]:
        moves: list[Move | None] = [None]

        def unpack(x: Any) -> Any:
            if moves[0] is None or not x.is_floating_point():
                return x
            return torch.empty_like(x).copy_(torch.from_numpy(np.asarray(moves[0](x.cpu().double().numpy()))))

        def pullback(outputs: Tensors, dys: Tensors, move: Move | None) -> Tensors:
            moves[0] = move
            with self._isolated(tensors), self._in_float64(self.wide):
                found = torch.autograd.grad(
                    [outputs[name] for name in dys], [*sources.values()], [*dys.values()], allow_unused=True
                )
            return dict(zip(sources, found))

        # The mode is slow, and a gradient check calls the function thousands of times.
        shapes = tuple(x.shape for x in tensors.values())
        watched = self.wide and (self.widened or shapes not in self._seen)
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._isolated(tensors))
            sources = {name: _tracked(tensors[name]) for name in wanted}
            stack.enter_context(self._in_float64(watched))
            if self.movable:
                stack.enter_context(torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, unpack))
            outputs = self.function(tensors)
        self._seen.add(shapes)
        return outputs, pullback

    @cached_property
    def _modules(self) -> list[Any]:
        roots = [thing for thing in self.captured.values() if isinstance(thing, torch.nn.Module)]
        return list({id(module): module for root in roots for module in root.modules()}.values())

    @cached_property
    def _seen(self) -> set[Any]:
        return set()

    @contextlib.contextmanager
    def _in_float64(self, wanted: bool) -> Iterator[None]:
        if not wanted:
            yield
            return
        eager = (
            torch.compiler.set_stance("force_eager") if "_dynamo" in vars(torch) else contextlib.nullcontext()
        )
        with eager, InFloat64() as mode:
            yield
        self.widened |= mode.widened

    @contextlib.contextmanager
    def _isolated(self, tensors: Tensors) -> Iterator[None]:
        """The same random numbers on every call. Afterwards, all that the user holds is as it was."""
        generators = [torch.default_generator, *torch.cuda.default_generators]
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.enable_grad())
            for module in self._modules:
                stack.enter_context(self._standing_in(module, tensors))
            for thing in self.captured.values():
                if isinstance(thing, torch.Generator):
                    generators.append(thing)
                elif isinstance(thing, torch.Tensor) and not thing.requires_grad:
                    stack.callback(_restore, thing, thing.clone())
            for generator in generators:
                stack.callback(generator.set_state, generator.get_state())
                generator.manual_seed(self.seed ^ 0x5EED)  # not the seed that may have drawn the inputs
            before = [generator.get_state() for generator in generators]
            yield
            self.random |= any(not torch.equal(g.get_state(), state) for g, state in zip(generators, before))

    @contextlib.contextmanager
    def _standing_in(self, module: Any, tensors: Tensors) -> Iterator[None]:
        """Our tensors in place of one module's own. What it caches in attributes meanwhile is dropped."""
        attributes = dict(vars(module))
        tables = [(table, dict(table.items())) for table in (module._parameters, module._buffers)]
        ours = [
            (table, k, self.weights[id(x)])
            for table, own in tables
            for k, x in own.items()
            if id(x) in self.weights
        ]
        try:
            for key, x in tables[1][1].items():
                if x is not None and id(x) not in self.weights:
                    module._buffers[key] = x.clone()
            for table, key, name in ours:
                table[key] = tensors[name]
            yield
            tensors.update({name: table[key] for table, key, name in ours})  # it may assign to a buffer
        finally:
            vars(module).clear()
            vars(module).update(attributes)
            for table, own in tables:
                for key in set(table.keys()) - set(own):
                    del table[key]
                for key, x in own.items():
                    table[key] = x


def _tracked(x: Any) -> Any:
    """What to differentiate by. A leaf may not be written to, so x becomes x + 0, and the 0 is the leaf."""
    if 0 in x.stride():
        return x.requires_grad_()
    zero = x.new_full((), -0.0).expand(x.shape).requires_grad_()  # adding -0 keeps even the sign of a 0
    x.add_(zero)
    return zero


def _restore(x: Any, before: Any) -> None:
    if x.shape == before.shape and not x.equal(before):
        x.data.copy_(before)
