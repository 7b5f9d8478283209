"""LBANN's protobuf schema, as message classes.

A dict is a message, a list a repeated field, a tuple an enum, and a string a scalar type. The text format
goes by names, so the field numbers do not have to be LBANN's.
"""

from typing import Any

from google.protobuf import any_pb2, descriptor_pb2, descriptor_pool, message_factory

from ...layers.strategy import AXES
from ..contents import Names
from .families import FIELDS
from .families.common import fields, words

PACKAGE = "lbann_data"
DATATYPE = ("DEFAULT_DATATYPE", "FLOAT", "DOUBLE", "FP16", "COMPLEX_FLOAT", "COMPLEX_DOUBLE")
DEVICE = ("DEFAULT_DEVICE", "CPU", "GPU")
OPERATORS = {kind: own for kind, own in FIELDS.items() if kind.endswith("Operator")}
OPERATOR = {
    **fields(DATATYPE, "input_datatype output_datatype"),
    "device_allocation": DEVICE,
    "parameters": "any",
}
#: The layers that we have nothing for: image augmentation, cross-grid sums, sorting, hashing and so on.
REFUSED_LAYERS = (
    "rotation composite_image_transformation cutout cross_grid_sum cross_grid_sum_slice sort uniform_hash "
    "dft_abs dist_embedding external"
)
LAYER_TYPES = {
    **fields({}, f"rowwise_weights_norms {REFUSED_LAYERS}"),
    "input": {"data_field": "string"},
    "slice": {"axis": "int64", "slice_points": ["int64"], "get_slice_points_from_reader": "string"},
    "operator_layer": {"ops": [OPERATOR]},
    **{kind: own for kind, own in FIELDS.items() if kind not in OPERATORS},
}
STRATEGY = [f"{axis}_{what}" for axis in AXES for what in ("groups", "splits")] + ["replications"]
LAYER = {
    "name": "string",
    **fields(["string"], "parents children weights"),
    **fields("string", "hint_layer data_layout device_allocation"),
    "datatype": DATATYPE,
    **fields("bool", "freeze num_neurons_from_data_reader"),
    "weights_data": [{}],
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
    "adagrad": fields("double", "learn_rate eps"),
    "rmsprop": fields("double", "learn_rate decay_rate eps"),
    **fields({}, "no_optimizer hypergradient_adam"),
}
_RATES: dict[str, Any] = {
    "step": {"step": "int64", "amt": "double"},
    "set": {"step": "int64", "val": "double"},
    "drop_fixed": {"drop_epoch": ["int64"], "amt": "double"},
    "linear_growth": {"target": "double", **fields("int64", "num_epochs delay")},
    "poly": {**fields("double", "power end_lr"), **fields("uint64", "num_epochs max_iter")},
    "cosine_decay": {
        **fields("double", "lr_max lr_min initial_warmup_learning_rate"),
        **fields("uint64", "decay_steps warmup_steps"),
    },
}
#: The callbacks that are honoured.
CALLBACKS = {
    **{f"{name}_learning_rate": {"weights": "string", **own} for name, own in _RATES.items()},
    "clip_gradient_norm": {"weights": "string", "global_norm": "bool", "value": "double"},
    "replace_weights": {**fields("string", "source_layers destination_layers"), "batch_interval": "int64"},
    "alternate_updates": {**fields("string", "layers_1 layers_2"), **fields("int64", "iters_1 iters_2")},
}
#: Those that only watch, check or save. Any other may change training, and so is refused.
WATCHERS = words(
    """check_dataset check_gradients check_metric check_nan check_small checkpoint compute_model_size
    confusion_matrix debug debug_io disp_io_stats dump_error_signals dump_gradients dump_mb_indices
    dump_model_graph dump_outputs dump_weights evaluate_progress export_onnx gpu_memory_usage hang init
    memory_profiler print print_model_description profiler progress_bar save_images save_model
    save_topk_models summarize_images summary sync_layers timeline timer"""
)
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
    **fields("int64", "num_epochs num_batches super_steps evaluation_frequency"),
    **fields("bool", "disable_cuda enable_subgraph_topology"),
    "subgraph_communication": ("PT2PT", "COLL", "COLL_OPT"),
    "subgraph_parent_grid_resources": "int64",
    "objective_function": {
        "layer_term": [{"layer": "string", "scale_factor": "double"}],
        "l2_weight_regularization": [{"scale_factor": "double", "weights": ["string"]}],
    },
    "metric": [
        {"layer_metric": fields("string", "layer name unit"), **fields({}, "executable_metric python_metric")}
    ],
    "layer": [LAYER],
    "weights": [WEIGHTS],
    "callback": [{**CALLBACKS, "other": {}}],
    **fields([{}], "summarizer amp"),
}
_AROUND = "trainer data_reader data_set_metadata training_algorithm"
#: The messages whose insides are passed over: because they do not affect the result, or are refused anyway.
SKIPPED = set(f"{_AROUND} summarizer amp executable_metric python_metric weights_data".split())
REFUSED = set(f"{REFUSED_LAYERS} hypergradient_adam".split())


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
        declare(name, kind)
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
