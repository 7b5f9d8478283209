import numpy as np


def gpt_weights(vocabulary, length, width, depth):
    def dense(inputs, outputs):
        return (inputs + 1) * outputs

    norm = 2 * width
    block = 2 * norm + 4 * dense(width, width) + dense(width, 4 * width) + dense(4 * width, width)
    return (vocabulary + length) * width + depth * block + norm + dense(width, vocabulary)


def top_k_probabilities(scores, temperature, k):
    kept = np.where(scores >= np.sort(scores)[-k], scores, -np.inf)
    powers = np.exp((kept - kept.max()) / temperature)
    return powers / powers.sum()


def split_heads(x, heads):
    # Without the transpose, a row of a head holds entries of other positions, so the mask hides nothing.
    length, width = x.shape
    return x.reshape(length, heads, width // heads).transpose(1, 0, 2)
