"""Import this before torchvision, timm or a model of transformers.

PyPI's torchvision is built for CUDA, so beside PyTorch's CPU build its compiled detection operators do not
load. Nothing here needs them, but importing torchvision fails unless these two are at least declared.
"""

from importlib import metadata

import torch

if torch.__version__.endswith("+cpu") and not metadata.version("torchvision").endswith("+cpu"):
    for name in "nms", "qnms":
        torch.library.define(f"torchvision::{name}", "(Tensor boxes, Tensor scores, float iou) -> Tensor")
