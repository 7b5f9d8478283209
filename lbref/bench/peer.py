"""Any lbref model as a PyTorch module with the same weights: a peer to time, and an oracle for tests."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.utils import fuse_conv_bn_eval

from .. import layers as L
from ..layers import Layer, Network, Part, ancestry
from .torch_layers import MODULES, cross_entropy, refuse, squared_error

#: lbref's keys for weights, and the names that PyTorch's modules give them.
NAMES = {"kernel": "weight", "matrix": "weight", "embeddings": "weight", "running_variance": "running_var"}
NAMES |= {"scale": "weight", "ih_matrix": "weight_ih", "hh_matrix": "weight_hh", "projection": "weight_hr"}
NAMES |= {"ih_bias": "bias_ih", "hh_bias": "bias_hh"}
#: Layers whose result is a new tensor that their own backward does not read, so a ReLU may overwrite it.
DISPOSABLE = (L.Convolution, L.FullyConnected, L.BatchNormalization, L.Sum)


class TorchModel(nn.Module):
    """``module({input name: tensor})`` gives ``{output name: tensor}``, or the objective if ``loss``."""

    def __init__(self, network: Network, weights: Mapping[str, Any], loss: bool = False) -> None:
        super().__init__()
        terms = [term for term in network.terms if loss and isinstance(term, L.LayerTerm)]
        if loss and len(terms) < len(network.terms):
            raise NotImplementedError("no PyTorch module stands in for a penalty on the weights")
        self.terms = [(network.name(term.layer), term.scale) for term in terms]
        wanted = network.loss_layers if loss else network.outputs
        self.results = [network.name(layer) for layer in wanted]
        self.dtype, self.layers = getattr(torch, network.dtype.name), nn.ModuleList()
        #: The parameters and running statistics, under lbref's keys.
        self.weights: dict[str, Any] = {}
        self.steps: list[Any] = []
        order = ancestry(wanted)
        self.inputs = [network.name(layer) for layer in order if isinstance(layer, L.Input)]
        self.readers = Counter(parent for layer in order for parent in layer.parents) + Counter(wanted)
        unread = self.readers.copy()
        for layer in order:
            if not isinstance(layer, L.Input):
                unread.subtract(layer.parents)
                module = self.translate(layer, loss and layer in wanted)
                load(module, layer, network, weights, self.weights)
                self.layers.append(module)
                parents = [parent and network.name(parent) for parent in layer.operands]
                finished = {network.name(parent) for parent in layer.parents if not unread[parent]}
                self.steps.append((network.name(layer), parents, sorted(finished), isinstance(layer, Part)))
        self.origins = [layer for layer in order if not isinstance(layer, L.Input)]

    def translate(self, layer: Layer, is_loss: bool) -> Any:
        refuse(layer, type(layer) in MODULES, type(layer).__name__)
        make = MODULES[type(layer)]
        averaged = is_loss and self.readers[layer] == 1 and make in (cross_entropy, squared_error)
        module = make(layer, "mean") if averaged else make(layer)
        if isinstance(layer, L.Relu):
            (parent,) = layer.parents
            copied = not isinstance(parent, L.Sum) or len(parent.parents) > 1
            module.inplace = isinstance(parent, DISPOSABLE) and copied and self.readers[parent] == 1
        return module.to(self.dtype)

    def forward(self, batch: Mapping[str, Any]) -> Any:
        values: dict[Any, Any] = {None: None, **batch}
        for module, (name, parents, finished, whole) in zip(self.layers, self.steps):
            values[name] = module(*[values[parent] if whole else main(values[parent]) for parent in parents])
            for parent in finished:
                del values[parent]
        if not self.terms:
            return {name: main(values[name]) for name in self.results}
        first, *rest = (objective_term(values[name], scale) for name, scale in self.terms)
        return sum(rest, first)

    def tensors(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        """The NumPy arrays that this module reads, as tensors."""
        tensors = {name: torch.from_numpy(np.asarray(batch[name])) for name in self.inputs}
        return {name: x.to(self.dtype) if x.is_floating_point() else x.long() for name, x in tensors.items()}

    def fold_batch_norm(self) -> None:
        """For inference: merge each batch norm into the convolution that only it reads."""
        for i, layer in enumerate(self.origins):
            parent: Any = layer.parents and layer.parents[0]
            if (
                isinstance(layer, L.BatchNormalization)
                and isinstance(parent, L.Convolution)
                and self.readers[parent] == 1
            ):
                at, transposed = self.origins.index(parent), isinstance(parent, L.Deconvolution)
                self.layers[at] = fuse_conv_bn_eval(self.layers[at], self.layers[i], transposed)
                self.layers[i] = nn.Identity()


def load(
    module: Any, layer: Layer, network: Network, weights: Mapping[str, Any], held: dict[str, Any]
) -> None:
    """Give the module its layer's weights. ``held`` collects the tensors by key, so that ties hold."""
    for own, weight in layer.weights.items():
        stem, mark, rest = own.partition("_l")
        key, name = network.keys[weight], NAMES.get(stem, stem) + mark + rest
        holder = next(part for part in module.modules() if hasattr(part, name))
        tensor = getattr(holder, name)
        tensor.data.copy_(torch.tensor(weights[key]).reshape(tensor.shape))
        setattr(holder, name, held.setdefault(key, tensor))


def main(outputs: Any) -> Any:
    return outputs[0] if isinstance(outputs, tuple) else outputs


def objective_term(values: Any, scale: float) -> Any:
    mean = values.mean() if values.ndim else values
    return mean if scale == 1 else scale * mean


def to_torch(model: Any, loss: bool = False) -> TorchModel:
    """A copy of ``model`` in PyTorch. ``NotImplementedError`` names a layer that has no counterpart."""
    return TorchModel(model.network, model.weights, loss)
