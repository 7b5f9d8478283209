"""Attention against PyTorch in float64, and where PyTorch is no oracle, against its definition."""

import numpy as np
import pytest

import lbref as lb
from lbref import ops
from lbref.backend import Twin
from lbref.ops.attention import join_heads, split_heads
from tests.conftest import available

close = np.testing.assert_allclose


def draw(rng, *shapes):
    return [rng.standard_normal(shape) for shape in shapes]


@pytest.fixture(params=["reference", "numba"])
def both_ways(request):
    """y, dq, dk and dv in float32: from the op itself, or from its twin."""

    def run(op, q, k, v, lengths=None, bias=None):
        op = op if request.param == "reference" else Twin(op, lb.get_backend(available(request.param)))
        q, k, v, bias = (x if x is None else np.asarray(x, np.float32) for x in (q, k, v, bias))
        y, saved = op.forward(q, k, v, lengths and np.array(lengths), bias, None)
        return y, *op.backward(saved, np.cos(np.arange(y.size, dtype=y.dtype)).reshape(y.shape))[:3]

    return run


def rotated(torch, x):
    """Rotary positions as products of complex numbers. x: (N, H, T, d)."""
    half = x.shape[-1] // 2
    steps, pairs = (torch.arange(n, dtype=torch.float64) for n in (x.shape[-2], half))
    z = torch.complex(x[..., :half], x[..., half:]) * torch.exp(1j * steps[:, None] / 1e4 ** (pairs / half))
    return torch.cat([z.real, z.imag], -1)


@pytest.mark.parametrize("causal, cross", [(False, False), (True, False), (False, True)])
def test_the_layer_and_its_gradients_are_pytorchs(rng, causal, cross):
    torch = pytest.importorskip("torch")
    x, memory = lb.Input((None, 6), name="x"), lb.Input((None, 4), name="memory") if cross else None
    lengths = lb.Input((), dtype="int64", name="lengths")
    layer = lb.MultiHeadAttention(x, 3, memory, causal, lengths, name="a")
    loss = lb.MeanSquaredError(layer, lb.Input((None, 6), name="truth"))
    model = lb.Model(layer, loss=loss, backend="reference", dtype="float64")
    for key, values in model.weights.items():
        model.weights[key] = rng.standard_normal(values.shape)
    batch = dict(zip(["x", "truth", "memory"][: 2 + cross], draw(rng, (2, 5, 6), (2, 5, 6), (2, 7, 4))))
    batch["lengths"] = np.array([5, 2])

    w = {key[2:]: torch.tensor(values, requires_grad=True) for key, values in model.weights.items()}
    queries, keys = (torch.tensor(batch[name]).transpose(0, 1) for name in ("x", "memory" if cross else "x"))
    y, _ = torch.nn.functional.multi_head_attention_forward(
        *(queries, keys, keys, 6, 3, None, torch.cat([w["query_bias"], w["key_bias"], w["value_bias"]])),
        *(None, None, False, 0.0, w["output_matrix"], w["output_bias"]),
        key_padding_mask=torch.arange(len(keys)) >= torch.tensor(batch["lengths"])[:, None],
        attn_mask=torch.ones(5, 5, dtype=torch.bool).triu(1) if causal else None,
        use_separate_proj_weight=True,
        q_proj_weight=w["query_matrix"],
        k_proj_weight=w["key_matrix"],
        v_proj_weight=w["value_matrix"],
    )
    ((y.transpose(0, 1) - torch.tensor(batch["truth"])) ** 2).mean().backward()
    close(model.predict(batch)["a"], y.detach().transpose(0, 1), 0, 1e-11)
    before = {key: np.array(values) for key, values in model.weights.items()}
    model.train_step(batch, lb.SGD(1.0))
    for key, values in model.weights.items():
        close(before[key] - values, w[key[2:]].grad, 0, 1e-10, err_msg=key)


def test_rotary_positions_a_scale_and_a_bias_are_pytorchs(rng):
    torch = pytest.importorskip("torch")
    q, k, v, bias, dy = draw(rng, (2, 3, 8), (2, 5, 8), (2, 5, 6), (2, 2, 1, 5), (2, 3, 6))
    tq, tk, tv = (torch.tensor(split_heads(x, 2), requires_grad=True) for x in (q, k, v))
    tbias = torch.tensor(bias, requires_grad=True)
    ty = torch.nn.functional.scaled_dot_product_attention(
        rotated(torch, tq), rotated(torch, tk), tv, tbias, scale=0.3
    )
    ty.backward(torch.tensor(split_heads(dy, 2)))
    rotary, op = ops.Rotary(2), ops.Attention(2, scale=0.3)
    y, saved = op.forward(rotary.forward(q)[0], rotary.forward(k)[0], v, None, bias)
    dq, dk, dv, _, dbias, _ = op.backward(saved, dy)
    ours = y, *rotary.backward(None, dq), *rotary.backward(None, dk), dv
    for got, expected in zip(ours, (ty.detach(), tq.grad, tk.grad, tv.grad)):
        close(got, join_heads(expected.numpy()), 0, 1e-12)
    close(dbias, tbias.grad, 0, 1e-12)


@pytest.mark.parametrize("rotary", [False, True])
def test_cached_decoding_gives_the_last_rows_of_the_full_pass(rng, rotary):
    q, kv = lb.Input((None, 4), name="q"), lb.Input((None, 4), name="kv")
    layer = lb.ScaledDotProductAttention(q, kv, kv, 2, causal=True, rotary=rotary, name="y")
    model, x = lb.Model(layer, backend="reference", dtype="float64"), rng.standard_normal((1, 5, 4))
    close(model.predict({"q": x[:, 3:], "kv": x})["y"], model.predict({"q": x, "kv": x})["y"][:, 3:])


def test_a_mask_of_booleans_hides_keys_as_lengths_do(rng):
    x, mask, n = (
        lb.Input((None, 4), name="x"),
        lb.Input((None,), "bool", name="mask"),
        lb.Input((), "int64", name="n"),
    )
    layers = [
        lb.ScaledDotProductAttention(x, x, x, 2, **hiding) for hiding in ({"mask": mask}, {"lengths": n})
    ]
    batch = {"x": rng.standard_normal((3, 5, 4)), "n": np.array([5, 0, 2])}
    batch["mask"] = np.arange(5) < batch["n"][:, None]
    masked, short = lb.Model(layers, backend="reference").predict(batch).values()
    assert np.array_equal(masked, short) and masked[0].all() and not masked[1].any()


def test_a_query_that_sees_no_key_gives_zeros_and_no_gradient(rng, both_ways):
    q, k, v = draw(rng, *[(1, 3, 4)] * 3)
    for result in both_ways(ops.Attention(2), q, k, v, [0]):
        assert not result.any()
    bias = np.zeros((1, 3, 3))
    bias[0, 1] = -np.inf
    y, dq, dk, dv = both_ways(ops.Attention(2), q, k, v, None, bias)
    assert not y[0, 1].any() and not dq[0, 1].any() and dk.all() and dv.all() and np.isfinite([dk, dv]).all()


@pytest.mark.parametrize("rubbish", [np.nan, np.inf])
def test_a_hidden_key_has_no_effect_whatever_it_holds(rng, both_ways, rubbish):
    q, k, v = draw(rng, *[(1, 2, 4)] * 3)
    expected = both_ways(ops.Attention(2), q, k[:, :1], v[:, :1])
    k[:, 1] = v[:, 1] = rubbish
    for hiding in ([1],), (None, [[0, -np.inf]]):
        for got, right in zip(both_ways(ops.Attention(2), q, k, v, *hiding), expected):
            close(got[:, : right.shape[1]], right, 0, 1e-6)
            assert not got[:, right.shape[1] :].any()
    with np.errstate(invalid="ignore"):
        y, dq, *_ = both_ways(ops.Attention(2, causal=True), q, k, v)
    close(y[:, 0], v[:, 0], 1e-6)
    assert np.isfinite(dq[:, 0]).all() and not np.isfinite(y[:, 1]).any()


@pytest.mark.parametrize("bias", [-1e9, np.finfo(np.float32).min])
def test_a_huge_bias_on_every_key_leaves_a_mean_in_both_passes(rng, both_ways, bias):
    q, k, v = draw(rng, *[(1, 3, 4)] * 3)
    y, _, _, dv = both_ways(ops.Attention(2), q, k, v, None, np.full((1, 3), bias))
    close(y[0], [v[0].mean(axis=0)] * 3, 0, 1e-6)
    close(dv[0], [np.cos(np.arange(12)).reshape(3, 4).mean(axis=0)] * 3, 0, 1e-6)


def test_dropout_drops_its_share_of_the_probabilities_and_differs_by_step_sample_and_head():
    zeros, v = np.zeros((2, 64, 2)), np.tile(np.eye(64), (2, 1, 2))  # y is then the probabilities
    masks = [
        ops.Attention(2, keep_prob=0.75).forward(zeros, zeros, v, counter=[0, step])[0] for step in (0, 1)
    ]
    masks = np.concatenate([split_heads(mask, 2).reshape(4, -1) for mask in masks]) * 64 * 0.75
    assert set(masks.round(12).flat) == {0, 1}
    close(masks.mean(axis=1), 0.75, 0, 0.03)
    close(np.corrcoef(masks), np.eye(8), 0, 0.06)


def test_dropout_is_for_training_only(rng):
    x = lb.Input((4, 6), name="x")
    batch = {"x": rng.standard_normal((3, 4, 6)), "n": [4, 1, 2]}
    lengths = lb.Input((), dtype="int64", name="n")
    layers = [lb.MultiHeadAttention(x, 2, lengths=lengths, dropout=p, name="a") for p in (0, 0.5)]
    plain, dropping = (lb.Model(a, loss=lb.MeanSquaredError(a, x), backend="reference") for a in layers)
    close(plain.predict(batch)["a"], dropping.predict(batch)["a"])
    assert abs(plain.train_step(batch, lb.SGD(0.1)) - dropping.train_step(batch, lb.SGD(0.1))) > 1e-3


@pytest.mark.parametrize(
    "make, message",
    [
        (lambda x: lb.MultiHeadAttention(x, 4, name="a"), "a: num_heads=4 must divide the 6 features"),
        (lambda x: lb.MultiHeadAttention(x, 0), "num_heads must be an integer of at least 1"),
        (lambda x: lb.MultiHeadAttention(x, 2, rotary=True), "need an even width for each head, got 3"),
        (lambda x: lb.MultiHeadAttention(x, 2, dropout=1), "dropout must be at least 0 and below 1"),
        (
            lambda x: lb.MultiHeadAttention(x, 2, lb.Input(6)),
            r"memory must have dims \(time, a fixed width\)",
        ),
        (lambda x: lb.MultiHeadAttention(x, 2, lengths=lb.Input(())), "lengths must hold integers"),
        (lambda x: lb.ScaledDotProductAttention(x, lb.Input(()), x, causal=True), "keys must have dims"),
    ],
)
def test_mistakes_are_named(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make(lb.Input((None, 6)))
