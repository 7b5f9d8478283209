"""Import this before torchvision, timm or a model of transformers.

PyPI's torchvision is built for CUDA, so beside PyTorch's CPU build its compiled detection operators do not
load. No test needs them, but importing torchvision fails unless these two are at least declared.
"""

import torch

if not torch.version.cuda:
    for name in "nms", "qnms":
        torch.library.define(f"torchvision::{name}", "(Tensor boxes, Tensor scores, float iou) -> Tensor")
