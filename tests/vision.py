"""Import this before torchvision, timm or a model of transformers."""

import lbref.bench.vision  # noqa: F401
