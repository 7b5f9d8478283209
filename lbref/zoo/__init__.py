"""Ready-made models and data."""

from .autoencoder import LETTERS, decode_latent, python_words, strings, vae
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
    "LETTERS",
    "STATES",
    "Blueprint",
    "balls",
    "char_rnn",
    "classifier",
    "cosmoflow",
    "dcgan",
    "decode",
    "decode_latent",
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
    "python_words",
    "random_batch",
    "read_text",
    "resnet18",
    "sample_text",
    "strings",
    "token_windows",
    "unet",
    "vae",
    "vgg",
    "vit",
    "windows",
    "zero_state",
]
