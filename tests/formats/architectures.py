"""Well-known architectures from their own libraries, made tiny. Each is (a module's maker, its inputs).

An input is a shape in which "n" is the batch and "t" a free length.
"""

import copy
import importlib
from functools import partial

import tests.vision  # noqa: F401

# isort: split
import timm
import torch
import transformers
from torch import nn
from torchvision import models
from torchvision.models import efficientnet, mobilenetv3, regnet

F = nn.functional


class Module(nn.Module):
    def __init__(self, run, **members):
        super().__init__()
        self.run = run
        for key, member in members.items():
            self.add_module(key, member)

    def forward(self, x, mask=None):
        return self.run(self, x) if mask is None else self.run(self, x, mask)


def resnext():
    return models.ResNet(models.resnet.Bottleneck, [1] * 4, 5, groups=2, width_per_group=4)


def mobilenet_v3():
    block = partial(mobilenetv3.InvertedResidualConfig, dilation=1, width_mult=1)
    blocks = [block(8, 3, 16, 8, True, "RE", 1), block(8, 5, 16, 16, True, "HS", 2)]
    return models.MobileNetV3(blocks, 16, 5)


def efficient_net():
    blocks = [efficientnet.FusedMBConvConfig(2, 3, 1, 8, 8, 1), efficientnet.MBConvConfig(2, 3, 2, 8, 16, 2)]
    return models.EfficientNet(blocks, 0.2, 0.5, 5)


def convnext():
    stages = [models.convnext.CNBlockConfig(8, 16, 1), models.convnext.CNBlockConfig(16, None, 2)]
    return models.ConvNeXt(stages, 0.5, layer_scale=0.5, num_classes=5)


class Inception(nn.Sequential):
    """GoogLeNet's and Inception v3's blocks, and the way in which both rescale their input."""

    transform_input = True

    def __init__(self):
        googlenet = importlib.import_module("torchvision.models.googlenet")
        blocks = googlenet.Inception(3, 2, 2, 2, 2, 2, 2), models.inception.InceptionA(8, 2)
        super().__init__(nn.MaxPool2d(3, 2, ceil_mode=True), *blocks, nn.AdaptiveAvgPool2d(4))

    def forward(self, x):
        return super().forward(models.GoogLeNet._transform_input(self, x))


def swin(**settings):
    return models.SwinTransformer([2, 2], 8, [2, 1], [2, 2], [4, 4], num_classes=5, **settings)


def encoder(batch_first, causal=False, **settings):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=batch_first, **settings)

    def run(m, x, mask=None):
        steps = x.size(int(batch_first))
        later = torch.full((steps, steps), -torch.inf).triu(1) if causal else None
        return m.net(x, later, None if mask is None else mask == 0, is_causal=causal)

    return Module(run, net=nn.TransformerEncoder(layer, 2, enable_nested_tensor=False))


def gpt(spelled_out):
    def run(m, x):
        n, t = x.shape
        h = m.tokens(x) + m.positions(torch.arange(t))
        q, k, v = (part.view(n, t, 2, 4).transpose(1, 2) for part in m.qkv(m.norm(h)).split(8, 2))
        if spelled_out:
            scores = (q @ k.transpose(-2, -1)) * 0.5
            y = scores.masked_fill(m.seen[:, :, :t, :t] == 0, -torch.inf).softmax(-1) @ v
        else:
            y = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return m.head(F.gelu(h + y.transpose(1, 2).contiguous().view(n, t, 8), approximate="tanh"))

    parts = {"tokens": nn.Embedding(11, 8), "positions": nn.Embedding(16, 8), "norm": nn.LayerNorm(8)}
    module = Module(run, **parts, qkv=nn.Linear(8, 24), head=nn.Linear(8, 11, bias=False))
    module.head.weight = module.tokens.weight
    module.register_buffer("seen", torch.ones(1, 1, 16, 16).tril())
    return module


def generator():
    return nn.Sequential(
        *[nn.Linear(6, 32), nn.Unflatten(1, (8, 2, 2)), nn.BatchNorm2d(8), nn.Upsample(scale_factor=2)],
        *[nn.ReflectionPad2d(1), nn.Conv2d(8, 8, 3), nn.InstanceNorm2d(8), nn.PReLU(8), nn.PixelShuffle(2)],
        *[nn.ConvTranspose2d(2, 3, 4, 2, 1), nn.InstanceNorm2d(3, affine=True), nn.LeakyReLU(0.2), nn.Tanh()],
    )


def unet():
    def block(inputs):
        return nn.Sequential(nn.Conv2d(inputs, 4, 3, padding=1), nn.GroupNorm(2, 4), nn.SiLU())

    def run(m, x):
        skip = m.down(x)
        low = F.interpolate(m.low(F.avg_pool2d(skip, 2)), size=skip.shape[2:], mode="bilinear")
        return m.up(torch.cat([skip, low], 1))

    return Module(run, down=block(3), low=block(4), up=block(8))


def from_timm(name, **settings):
    return partial(timm.create_model, name, num_classes=5, **settings)


def from_transformers(name, **settings):
    def make():
        config = transformers.AutoConfig.for_model(
            name, vocab_size=11, max_position_embeddings=16, **settings
        )
        net = transformers.AutoModel.from_config(config)
        return Module(lambda m, x, mask: m.net(input_ids=x, attention_mask=mask)[0], net=net)

    return make


IMAGES, TOKENS = {"x": ("n", 3, 32, 32)}, {"x": ("n", "t"), "mask": ("n", "t")}
VIT = {"img_size": 32, "patch_size": 8, "embed_dim": 8, "depth": 2, "num_heads": 2, "drop_path_rate": 0.5}
BERT = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
CLASSIFIERS = {
    "resnext": resnext,
    "regnet": lambda: models.RegNet(regnet.BlockParams([1, 1], [8, 16], [4, 4], [1, 1], [2, 2], 0.25), 5, 8),
    "densenet": lambda: models.DenseNet(4, (2, 1), 8, 2, 0.1, 5),
    "mobilenet_v2": lambda: models.MobileNetV2(5, 0.25, [[1, 16, 1, 1], [2, 24, 2, 2]]),
    "mobilenet_v3": mobilenet_v3,
    "efficientnet": efficient_net,
    "convnext": convnext,
    "shufflenet": lambda: models.ShuffleNetV2([2, 1, 1], [4, 8, 8, 8, 8], 5),
    "squeezenet": lambda: models.SqueezeNet("1_1", 5),
    "inception": Inception,
    "vit": lambda: models.VisionTransformer(32, 8, 2, 2, 8, 16, 0.1, 0.1, 5),
    "swin": swin,
    "swin_v2": lambda: swin(
        block=models.swin_transformer.SwinTransformerBlockV2,
        downsample_layer=models.swin_transformer.PatchMergingV2,
    ),
    "timm_resnet": from_timm("test_resnet"),
    "timm_efficientnet": from_timm("test_efficientnet", pad_type="same"),
    "timm_convnext": from_timm(
        "convnext_atto", ls_init_value=0.5, depths=(1, 1, 1, 1), dims=(8, 8, 8, 8), drop_path_rate=0.5
    ),
    "timm_vit": from_timm("vit_tiny_patch16_224", **VIT),
    "timm_deit": from_timm("deit_tiny_distilled_patch16_224", **VIT),
    "timm_swin": from_timm(
        "swin_tiny_patch4_window7_224",
        **{
            "img_size": 32,
            "patch_size": 2,
            "embed_dim": 8,
            "depths": (2, 1),
            "num_heads": (2, 2),
            "window_size": 4,
        },
    ),
    "timm_mixer": lambda: timm.models.MlpMixer(5, 32, 3, 8, 2, 8, drop_path_rate=0.5),
}
ARCHITECTURES = {name: (make, IMAGES) for name, make in CLASSIFIERS.items()} | {
    "encoder": (partial(encoder, True, activation="gelu"), {"x": ("n", "t", 8), "mask": ("n", "t")}),
    "time_major_encoder": (
        partial(encoder, False, norm_first=True),
        {"x": ("t", "n", 8), "mask": ("n", "t")},
    ),
    "causal_encoder": (partial(encoder, True, True), {"x": ("n", "t", 8)}),
    "gpt": (partial(gpt, False), {"x": ("n", "t")}),
    "spelled_out_gpt": (partial(gpt, True), {"x": ("n", "t")}),
    "generator": (generator, {"x": ("n", 6)}),
    "unet": (unet, IMAGES),
    "free_unet": (unet, {"x": ("n", 3, "t", "u")}),
    "bert": (from_transformers("bert", **BERT), TOKENS),
    "eager_bert": (from_transformers("bert", **BERT, attn_implementation="eager"), TOKENS),
    "distilbert": (from_transformers("distilbert", dim=8, n_layers=1, n_heads=2, hidden_dim=16), TOKENS),
    "roberta": (from_transformers("roberta", **BERT), TOKENS),
    "gpt2": (from_transformers("gpt2", n_embd=8, n_layer=1, n_head=2, use_cache=False), TOKENS),
    "llama": (from_transformers("llama", **BERT, num_key_value_heads=1, use_cache=False), TOKENS),
}


def built(name, random=True):
    """With no weight left at 0 or 1, where a mix-up would not show, and with or without its dropout."""
    torch.manual_seed(0)
    module = ARCHITECTURES[name][0]()
    for weight in module.parameters():
        weight.data += 0.05 * torch.randn_like(weight)
    for part in module.modules():
        if isinstance(part, nn.Embedding) and part.padding_idx is not None:
            part.weight.data[part.padding_idx] = 0
        for rate in "p", "drop_prob", "drop_rate", "dropout", "attention_dropout":
            if not random and isinstance(getattr(part, rate, None), float):
                setattr(part, rate, 0.0)
    return module.eval()


def batch(name, n, t):
    arrays = {}
    for key, dims in ARCHITECTURES[name][1].items():
        shape = [{"n": n, "t": t, "u": t + 4}.get(size, size) for size in dims]
        if key == "mask":
            arrays[key] = (torch.arange(t) < t - torch.arange(n)[:, None]).long()
        else:
            arrays[key] = torch.randint(11, shape) if dims == ("n", "t") else torch.randn(shape)
    return arrays


def export(module, name, how, path):
    """``how`` has "dynamo" or "script", and perhaps "training", "fixed" (sizes) and "one" (sample)."""
    inputs, dynamo = ARCHITECTURES[name][1], "dynamo" in how
    free = {key: {i: n for i, n in enumerate(dims) if isinstance(n, str)} for key, dims in inputs.items()}
    options = {"dynamo": dynamo, "input_names": list(inputs), "output_names": ["y"], "verbose": False}
    if "fixed" not in how:
        options |= {"dynamic_shapes": tuple(free.values())} if dynamo else {"dynamic_axes": free}
    if "training" in how:
        training = {"training": torch.onnx.TrainingMode.TRAINING, "do_constant_folding": False}
        options |= {"optimize": False} if dynamo else training
    example = tuple(batch(name, 1 if "one" in how else 2, 6).values())
    torch.onnx.export(copy.deepcopy(module).train("training" in how), example, path, **options)
