"""GPT-2 checkpoints from the Hugging Face hub, or from a folder, as the zoo's GPT."""

import json
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from ..model import Model
from ..ops import Array
from ..ops.base import require
from .transformers import gpt

Source = str | PathLike[str]

#: The settings of a GPT-2 that the zoo's has no argument for.
FIXED = {
    "model_type": "gpt2",
    "activation_function": "gelu_new",
    "layer_norm_epsilon": 1e-5,
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "add_cross_attention": False,
    "tie_word_embeddings": True,
}


def pretrained_gpt(source: Source = "distilbert/distilgpt2", dropout: float = 0, **keywords: Any) -> Model:
    """A ``gpt`` with the weights of a GPT-2: a name on the hub or a folder. It takes ``Model``'s keywords."""
    import ml_dtypes  # noqa: F401 (it lets NumPy hold a checkpoint in bfloat16)
    from safetensors.numpy import load_file

    config = json.loads(_file(source, "config.json").read_text())
    width, depth = config.get("n_embd", 768), config.get("n_layer", 12)
    others = [f"{key}={config[key]!r}" for key, value in FIXED.items() if config.get(key, value) != value]
    others += [f"n_inner={config['n_inner']}"] if config.get("n_inner") not in (None, 4 * width) else []
    if others:
        raise NotImplementedError(
            f"{source}: the zoo's GPT is a plain GPT-2, but this has {', '.join(others)}"
        )
    state = {
        key.removeprefix("transformer."): x
        for key, x in load_file(_file(source, "model.safetensors")).items()
    }
    try:
        weights = _renamed(state, depth)
    except KeyError as missing:
        raise ValueError(f"{source}: model.safetensors has no {missing}") from None
    vocab_size, length = len(weights["tokens.embeddings"]), len(weights["positions.embeddings"])
    net = gpt(vocab_size, width, depth, config.get("n_head", 12), length, dropout)
    return net.model(
        weights={key: x.astype(np.float32, copy=False) for key, x in weights.items()}, **keywords
    )


def pretrained_tokenizer(source: Source = "distilbert/distilgpt2") -> Any:
    """Its ``tokenizers.Tokenizer``, which has ``encode(text).ids`` and ``decode(ids)``."""
    from tokenizers import Tokenizer

    return Tokenizer.from_file(str(_file(source, "tokenizer.json")))


def _file(source: Source, name: str) -> Path:
    if not isinstance(source, str) or Path(source).is_dir():
        require(Path(source, name).is_file(), f"the folder {source} has no {name}")
        return Path(source, name)
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(source, name))


def _renamed(state: dict[str, Array], depth: int) -> dict[str, Array]:
    """GPT-2 stores its matrices as (in, out), with those of the queries, keys and values side by side."""
    weights = {"tokens.embeddings": state["wte.weight"], "positions.embeddings": state["wpe.weight"]}
    norms, products = {"norm": "ln_f"}, dict[str, Any]()
    for ours, theirs in ((f"block{i}", f"h.{i}") for i in range(depth)):
        norms |= {f"{ours}_norm{i}": f"{theirs}.ln_{i}" for i in (1, 2)}
        products |= {
            f"{theirs}.attn.c_attn": [f"{ours}_attention.{role}_" for role in ("query", "key", "value")],
            f"{theirs}.attn.c_proj": [f"{ours}_attention.output_"],
            f"{theirs}.mlp.c_fc": [f"{ours}_expand."],
            f"{theirs}.mlp.c_proj": [f"{ours}_project."],
        }
    for ours, theirs in norms.items():
        weights |= {f"{ours}.scale": state[f"{theirs}.weight"], f"{ours}.bias": state[f"{theirs}.bias"]}
    for theirs, prefixes in products.items():
        for key, joined in ("matrix", state[f"{theirs}.weight"].T), ("bias", state[f"{theirs}.bias"]):
            weights |= {prefix + key: x for prefix, x in zip(prefixes, np.split(joined, len(prefixes)))}
    return weights
