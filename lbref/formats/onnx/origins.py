"""What a file says about its constants. ONNX itself does not tell a parameter from a buffer.

PyTorch's default exporter lists both in metadata. Otherwise there are only the constants' names.
"""

import re
from typing import NamedTuple

import numpy as np
import onnx

from ...ops import Array

SIGNATURE = "pkg.torch.export.ExportedProgram.graph_signature"
CALL = "pkg.torch.onnx.fx_node"
FOLDED_FROM = "pkg.onnxscript.optimizer.folded_from"
#: Stands for a number in the module's code, which that exporter may merge with an equal parameter.
NUMBER = "<number>"
#: That exporter names a folded constant after the last function applied. These only move entries.
MOVED = (
    r"(val|t|permute|transpose|view|_unsafe_view|reshape|(un)?squeeze|slice|select|split|getitem|cat|stack"
    r"|expand|repeat|clone|_to_copy|detach|alias|index|embedding)(_\d+)?"
)
#: The modules that leave training mode with ``eval()``.
MODAL = r"torch\.nn\.modules\.(dropout|batchnorm)|Attention'|StochasticDepth'|DropPath'"


class Origin(NamedTuple):
    name: str
    #: Whether the source trained it. None if the file does not say.
    trained: bool | None = None
    #: Whether the exporter made it from other constants, so that it may be a copy of one of those.
    folded: bool = False
    #: Whether it made it with arithmetic.
    computed: bool = False
    initializer: bool = True


class Exporter:
    """The program that wrote a model."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self.torch, self.tensorflow = model.producer_name == "pytorch", model.producer_name == "tf2onnx"
        signature = metadata(model.graph).get(SIGNATURE, "")
        listed = re.findall(r"^(\w+): (PARAMETER|BUFFER|CONSTANT_TENSOR) target='(.*?)'", signature, re.M)
        #: Whether each of the module's tensors is a parameter, and its name for each of the traced graph's.
        self.kinds = {name: kind == "PARAMETER" for _, kind, name in listed} | {NUMBER: False}
        self.traced_names = {traced: name for traced, _, name in listed}
        self.torchscript = self.torch and not signature
        #: For each constant that the exporter computed, the tensors that it came from.
        self.folds = {
            x.name: re.findall(r"'(.*?)'", metadata(x).get(FOLDED_FROM, "")) for x in model.graph.value_info
        }
        self.batch_statistics = any(
            node.op_type == "BatchNormalization" and any(node.output[1:]) for node in model.graph.node
        )

    def origin(self, name: str) -> Origin:
        """That of an initializer."""
        if name in self.kinds:
            return Origin(name, self.kinds[name])
        if self.torch and not self.torchscript:
            parts = self.folds.get(name, [])
            if name.startswith("linear") and "zeros" in parts:  # an RNN's first step: its bias, or nothing
                return Origin(name, any("bias" in part for part in parts), True)
            if self.kinds.get(name.removesuffix("_bias")):  # a batch norm, folded into that kernel
                return Origin(name, True)
            kinds = {self.kinds[part] for part in parts if part in self.kinds}
            if any(re.fullmatch(r"(index|embedding)(_\d+)?", part) for part in (name, *parts)):
                kinds = {any(kinds)}  # the buffers only say where to look
            return Origin(name, any(kinds), True, len(kinds) > 1 or not re.fullmatch(MOVED, name))
        folded = self.tensorflow or (self.torchscript and anonymous(name))
        if re.search(r"(^|[._/])(mask|buffer|recip|zero|pe|inv_freq|coords_table)s?(_?_?\d+|:0)?$", name):
            return Origin(name, False, folded)
        learned = "ReadVariableOp" in name or (self.torch and re.search(r"\b(weight|bias)$", name))
        return Origin(name, True if learned else None, folded)

    def names_a_copy(self, node: onnx.NodeProto) -> bool:
        """TorchScript's exporter stores equal tensors once, and names the others in Identity nodes."""
        return self.torchscript and node.op_type == "Identity" and not anonymous(node.output[0])

    def arguments(self, node: onnx.NodeProto) -> frozenset[str]:
        """The module's tensors that a node was given, before equal ones were merged. Empty if not known."""
        call = metadata(node).get(CALL, "")
        given = set(re.findall(r"%(\w+)", call))
        named = frozenset(self.traced_names[x] for x in given if x in self.traced_names)
        for parts in (self.folds.get(name, []) for name in node.input):
            if given.intersection(parts):  # it was given something computed from them, such as a transpose
                named |= self.kinds.keys() & parts
        if node.op_type == "InstanceNormalization" and call and not (named and "instance_norm" in call):
            return frozenset([NUMBER])  # the exporter made up its ones and zeros
        return named or frozenset([NUMBER] if re.search(r"args = \(%\w+, [-\d][^,]*\), kw", call) else [])

    def padding_index(self, node: onnx.NodeProto, table: Array) -> int | None:
        """An embedding's row that does not train. TorchScript's exporter leaves only its zeros."""
        if call := metadata(node).get(CALL):
            given = re.search(r"aten\.embedding\.default\]\(args = \(%\w+, %\w+, (\d+)", call)
            return int(given[1]) if given else None
        blank = np.flatnonzero(~table.any(axis=1)).tolist()
        return blank[0] if len(blank) == 1 and self.torch else None

    def follows_the_mode(self, node: onnx.NodeProto) -> bool:
        """Whether a node is in training mode only because a PyTorch module was when it was exported."""
        if self.torchscript:  # a node's name is the path of its module, so "/Dropout" is a plain function
            return self.batch_statistics or node.name.count("/") > 1
        classes = metadata(node).get("pkg.torch.onnx.class_hierarchy", "")
        return bool(re.search(MODAL, classes))


def anonymous(name: str) -> bool:
    return bool(re.match(r"onnx::|/|\d+$", name))


def metadata(
    proto: onnx.ModelProto | onnx.GraphProto | onnx.NodeProto | onnx.ValueInfoProto,
) -> dict[str, str]:
    return {entry.key: entry.value for entry in proto.metadata_props}
