"""The part of LBANN's protobuf schema that we have layers for, as message classes.

A dict is a message, a list a repeated field, a tuple an enum, and a string a scalar type. The text format
goes by names, so the field numbers do not have to be LBANN's.
"""

from typing import Any

from google.protobuf import any_pb2, descriptor_pb2, descriptor_pool, message_factory

from ...layers.strategy import AXES
from ..contents import Names

PACKAGE = "lbann_data"
DATATYPE = ("DEFAULT_DATATYPE", "FLOAT", "DOUBLE", "FP16", "COMPLEX_FLOAT", "COMPLEX_DOUBLE")
DEVICE = ("DEFAULT_DEVICE", "CPU", "GPU")
TENSOR_OPS = ("DEFAULT_TENSOR_OPS", "NO_TENSOR_OPS", "USE_TENSOR_OPS", "USE_TENSOR_OPS_ALLOW_CONVERSION")


def fields(kind: Any, names: str) -> dict[str, Any]:
    return dict.fromkeys(names.split(), kind)


CONVOLUTION = {
    **fields("int64", "num_dims out_channels"),
    **fields(["int64"], "kernel_size stride padding dilation"),
    "groups": {"value": "int64"},
    "has_bias": {"value": "bool"},
    "conv_tensor_op_mode": TENSOR_OPS,
}
OPERATORS = {
    **fields({}, "Sigmoid Tanh Add Subtract Multiply Negative Square"),
    "Scale": {"constant": "double"},
}
LAYER_TYPES = {
    "input": {"data_field": "string"},
    "fully_connected": {"num_neurons": "int64", **fields("bool", "has_bias transpose")},
    "channelwise_fully_connected": {
        "output_channel_dims": ["uint64"],
        **fields({"value": "bool"}, "bias transpose"),
    },
    "convolution": CONVOLUTION,
    "deconvolution": {**CONVOLUTION, "output_padding": ["int64"]},
    "pooling": {
        "pool_mode": "string",
        "has_vectors": "bool",
        **fields("int64", "num_dims pool_dims_i pool_pads_i pool_strides_i"),
        **fields(["int64"], "pool_dims pool_pads pool_strides"),
    },
    "batch_normalization": {
        **fields("double", "decay epsilon scale_init bias_init"),
        "statistics_group_size": "int64",
        "stats_aggregation": "string",
        "no_bessel_correction": "bool",
    },
    "gru": {"hidden_size": "uint64", "num_layers": {"value": "uint64"}},
    "embedding": {**fields("int64", "num_embeddings embedding_dim"), "padding_idx": {"value": "int64"}},
    "elu": {"alpha": "double"},
    "leaky_relu": {"negative_slope": "double"},
    "softmax": {"softmax_mode": "string"},
    "cross_entropy": {"use_labels": "bool"},
    "dropout": {"keep_prob": "double"},
    "reshape": {"dims": ["int64"]},
    "permute": {"axes": ["int64"]},
    "slice": {"axis": "int64", "slice_points": ["int64"]},
    "concatenation": {"axis": "int64"},
    "weights_layer": {"dims": ["int64"]},
    "constant": {"value": "double", "num_neurons": ["int64"]},
    "weighted_sum": {"scaling_factors": ["double"]},
    "operator_layer": {
        "ops": [
            {
                **fields(DATATYPE, "input_datatype output_datatype"),
                "device_allocation": DEVICE,
                "parameters": "any",
            }
        ]
    },
    **fields({}, "relu log_softmax identity split sum hadamard stop_gradient dummy evaluation"),
    **fields({}, "entrywise_scale_bias channelwise_scale_bias mean_squared_error categorical_accuracy"),
}
STRATEGY = [f"{axis}_{what}" for axis in AXES for what in ("groups", "splits")] + ["replications"]
LAYER = {
    "name": "string",
    **fields(["string"], "parents children weights"),
    **fields("string", "hint_layer data_layout device_allocation"),
    "datatype": DATATYPE,
    "freeze": "bool",
    "grid_tag": {"value": "int64"},
    "parallel_strategy": {
        **dict.fromkeys([*STRATEGY, "procs_per_replica"], "int64"),
        "grid_tag": {"value": "int64"},
    },
    **LAYER_TYPES,
}
OPTIMIZER = {
    "sgd": {**fields("double", "learn_rate momentum"), "nesterov": "bool"},
    "adam": fields("double", "learn_rate beta1 beta2 eps adamw_weight_decay"),
    **fields({}, "no_optimizer adagrad rmsprop hypergradient_adam"),
}
INITIALIZER = {
    "constant_initializer": {"value": "double"},
    "value_initializer": {"values": ["float"], "values_d": ["double"]},
    "numpy_initializer": {"file": "string"},
    "uniform_initializer": fields("double", "min max"),
    "normal_initializer": fields("double", "mean standard_deviation"),
    **{f"{a}_{b}_initializer": {} for a in ("glorot", "he", "lecun") for b in ("normal", "uniform")},
}
WEIGHTS = {
    "name": "string",
    "optimizer": OPTIMIZER,
    "datatype": DATATYPE,
    "sharded": "bool",
    "sharding_strategy": ("FULL", "GRID_ROWS", "GRID_COLS"),
    "initializer": INITIALIZER,
}
MODEL = {
    **fields("string", "name data_layout"),
    "num_epochs": "int64",
    **fields("bool", "disable_cuda enable_subgraph_topology"),
    "subgraph_communication": ("PT2PT", "COLL", "COLL_OPT"),
    "subgraph_parent_grid_resources": "int64",
    "objective_function": {
        "layer_term": [{"layer": "string", "scale_factor": "double"}],
        "l2_weight_regularization": [{"scale_factor": "double", "weights": ["string"]}],
    },
    "metric": [{"layer_metric": fields("string", "layer name unit"), "executable_metric": {}}],
    "layer": [LAYER],
    "weights": [WEIGHTS],
    **fields([{}], "callback summarizer amp"),
}
_AROUND = "trainer data_reader data_set_metadata training_algorithm"
#: The messages whose insides are passed over.
SKIPPED = set(
    f"{_AROUND} callback summarizer amp executable_metric adagrad rmsprop hypergradient_adam".split()
)


def _pool() -> descriptor_pool.DescriptorPool:
    file = descriptor_pb2.FileDescriptorProto(
        name="lbann", package=PACKAGE, dependency=[any_pb2.DESCRIPTOR.name]
    )
    names, enums = Names(()), dict[tuple[str, ...], str]()

    def declare(name: str, kind: Any) -> str:
        name = names.fresh(name)
        if isinstance(kind, tuple):
            enums[kind] = name
            file.enum_type.add(name=name, value=[{"name": x, "number": i} for i, x in enumerate(kind)])
        else:
            members = [field(number, *item) for number, item in enumerate(kind.items(), 1)]
            file.message_type.add(name=name, field=members)
        return name

    def field(number: int, name: str, kind: Any) -> dict[str, Any]:
        label, (kind,) = ("LABEL_REPEATED", kind) if isinstance(kind, list) else ("LABEL_OPTIONAL", [kind])
        common = {"name": name, "number": number, "label": label}
        if isinstance(kind, str):
            return common | (
                {"type_name": ".google.protobuf.Any"} if kind == "any" else {"type": f"TYPE_{kind.upper()}"}
            )
        known = isinstance(kind, tuple) and enums.get(kind)
        return common | {"type_name": known or declare(name.title().replace("_", ""), kind)}

    for name, kind in OPERATORS.items():
        declare(f"{name}Operator", kind)
    declare("LbannPB", {"model": MODEL, "optimizer": OPTIMIZER, **fields([{}], _AROUND)})
    pool = descriptor_pool.DescriptorPool()
    pool.AddSerializedFile(any_pb2.DESCRIPTOR.serialized_pb)
    pool.Add(file)
    return pool


POOL = _pool()


def message(name: str, **values: Any) -> Any:
    return message_factory.GetMessageClass(POOL.FindMessageTypeByName(f"{PACKAGE}.{name}"))(**values)


def chosen(proto: Any, among: Any) -> list[str]:
    """Which of the fields ``among`` are set."""
    return [field.name for field, _ in proto.ListFields() if field.name in among]
