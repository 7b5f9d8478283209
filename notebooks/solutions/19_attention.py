import numpy as np


def attention_backward(dy, q, k, v):
    scale = 1 / np.sqrt(q.shape[1])
    scores = scale * q @ k.T
    powers = np.exp(scores - scores.max(axis=1, keepdims=True))
    p = powers / powers.sum(axis=1, keepdims=True)
    ds = p * (dy @ v.T - (dy * (p @ v)).sum(axis=1, keepdims=True))
    return scale * ds @ k, scale * ds.T @ q, p.T @ dy


def merge_tiles(first, second):
    largest = np.maximum(first[0], second[0])
    a, b = np.exp(first[0] - largest), np.exp(second[0] - largest)
    return largest, a * first[1] + b * second[1], a * first[2] + b * second[2]


def causal_tiles(q, k, v, tile):
    largest, total, weighted = np.full((len(q), 1), -np.inf), 0, 0
    for start in range(0, len(k), tile):
        scores = q @ k[start : start + tile].T / np.sqrt(q.shape[1])
        query, key = np.indices(scores.shape)
        scores[start + key > query] = -np.inf  # the mask is about positions in the whole sequence
        new_largest = np.maximum(largest, scores.max(axis=1, keepdims=True))
        correction, powers = np.exp(largest - new_largest), np.exp(scores - new_largest)
        total = correction * total + powers.sum(axis=1, keepdims=True)
        weighted = correction * weighted + powers @ v[start : start + tile]
        largest = new_largest
    return weighted / total
