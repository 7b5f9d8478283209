"""Tiling, resizing, cropping and unpooling."""

from typing import Any

from .... import layers
from ....layers import Layer
from ....ops.base import require
from .common import Native, Options, expansion, fields, fixed, like
from .indexing import resampled


def read_tessellate(p: Any, options: Options, x: Layer) -> Layer:
    hint = options.pop("hint_layer", None)
    dims = tuple(p.dims) if hint is None else hint.dims
    require(len(dims) == len(x.dims), f"dims {x.dims} cannot be repeated to dims {dims}")
    return layers.Tessellate(x, dims, hint if None in dims else None, **options)


def read_upsample(p: Any, options: Options, x: Layer) -> Layer:
    require(p.upsample_mode == "nearest", f'upsample_mode must be "nearest", got {p.upsample_mode!r}')
    factors = tuple(p.scale_factors) if p.has_vectors else (p.scale_factors_i,) * p.num_dims
    require(len(factors) == len(x.dims) - 1, f"it has {len(factors)} factors for an input of dims {x.dims}")
    return layers.Upsample(x, factors, **options)


def read_bilinear_resize(p: Any, options: Options, x: Layer) -> Layer:
    return layers.Resize(layers.StopGradient(x), (p.height, p.width), mode="linear", **options)


def read_unpooling(p: Any, options: Options, x: Layer) -> Layer:
    pooling = options.pop("hint_layer", None)
    require(
        isinstance(pooling, layers.Pooling) and pooling.op.mode == "max",
        "its hint_layer must be a max pooling",
    )
    op = pooling.op
    return layers.Unpooling(x, pooling.operands[0], op.kernel_size, op.stride, op.padding, **options)


@expansion
def write_tessellate(layer: Any, x: Layer, model: Layer | None) -> Layer:
    x = like(x, (1,) * (len(layer.dims) - len(x.dims)) + x.dims)
    if None in layer.dims and model and model.dims == layer.dims:
        return Native("tessellate", layer.dims, x, hint=model)
    return Native("tessellate", layer.dims, x, dims=fixed(layer))


@expansion
def write_resize(layer: Any, x: Layer, _: Layer | None) -> Layer:
    factors = layer.scale_factor or ()
    plain = (layer.mode, layer.coordinates, layer.rounding) == ("nearest", "asymmetric", "floor")
    if not (plain and len(factors) == len(x.dims) - 1 > 0 and all(map(float.is_integer, factors))):
        return resampled(layer)
    own: Any = {"upsample_mode": "nearest", "num_dims": len(factors), "has_vectors": True}
    return Native("upsample", layer.dims, x, scale_factors=list(map(int, factors)), **own)


@expansion
def write_crop(layer: Any, x: Layer, position: Layer | None, _: Layer | None) -> Layer:
    if position is None:
        return resampled(layer)
    if whole := len(x.dims) - fixed(position)[0]:  # LBANN has a position for every dim
        position = layers.Concatenation(layers.Constant(0, whole), position)
    return Native("crop", layer.dims, x, position, dims=fixed(layer))


@expansion
def write_unpooling(layer: Any, x: Layer, original: Layer) -> Layer:
    pooling = layers.Pooling(original, "max", layer.kernel_size, layer.stride, layer.padding)
    return Native("unpooling", layer.dims, x, hint=pooling, num_dims=len(x.dims) - 1)


FIELDS: dict[str, Any] = {
    **fields({"dims": ["int64"]}, "tessellate crop"),
    "upsample": {
        "upsample_mode": "string",
        "has_vectors": "bool",
        "scale_factors": ["int64"],
        **fields("int64", "num_dims scale_factors_i"),
    },
    "bilinear_resize": fields("int64", "height width"),
    "unpooling": {"num_dims": "int64"},
}
READERS: dict[str, Any] = {
    "tessellate": read_tessellate,
    "upsample": read_upsample,
    "bilinear_resize": read_bilinear_resize,
    "crop": lambda p, options, x, position: layers.Crop(x, tuple(p.dims), position, **options),
    "unpooling": read_unpooling,
}
WRITERS: dict[type, Any] = {
    layers.Tessellate: write_tessellate,
    **dict.fromkeys((layers.Resize, layers.Upsample), write_resize),
    layers.Unpooling: write_unpooling,
    layers.Crop: write_crop,
}
