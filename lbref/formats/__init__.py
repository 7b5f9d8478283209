"""Layer graphs and plain weights, to files and back. ``lbref.files`` does the same for models."""

from .recurrent import rnn_from_mxnet, rnn_from_torch, rnn_to_mxnet, rnn_to_torch

__all__ = ["rnn_from_mxnet", "rnn_from_torch", "rnn_to_mxnet", "rnn_to_torch"]
