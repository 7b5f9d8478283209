"""Ready-made models and data."""

from .blueprint import Blueprint, random_batch
from .characters import (
    ALPHABET,
    STATES,
    char_rnn,
    decode,
    encode,
    python_topics,
    read_text,
    sample_text,
    windows,
    zero_state,
)
from .classifiers import classifier, digits_cnn, digits_gru, lenet5, vgg
from .gan import dcgan
from .images import FASHION_CLASSES, digits, fashion_mnist
from .pretrained import pretrained_gpt, pretrained_tokenizer
from .resnet import load_torchvision, resnet18
from .transformers import generate, gpt, token_windows, vit
from .volumes import balls, cosmoflow, fields, unet

__all__ = [
    "ALPHABET",
    "FASHION_CLASSES",
    "STATES",
    "Blueprint",
    "balls",
    "char_rnn",
    "classifier",
    "cosmoflow",
    "dcgan",
    "decode",
    "digits",
    "digits_cnn",
    "digits_gru",
    "encode",
    "fashion_mnist",
    "fields",
    "generate",
    "gpt",
    "lenet5",
    "load_torchvision",
    "pretrained_gpt",
    "pretrained_tokenizer",
    "python_topics",
    "random_batch",
    "read_text",
    "resnet18",
    "sample_text",
    "token_windows",
    "unet",
    "vgg",
    "vit",
    "windows",
    "zero_state",
]
