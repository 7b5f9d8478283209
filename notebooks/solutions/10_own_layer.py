import numpy as np

import lbref as lb


class Glu(lb.ops.Op):
    def forward(self, x):
        a, b = np.hsplit(x, 2)
        gate = 1 / (1 + np.exp(-b))
        return a * gate, (a, gate)

    def backward(self, saved, dy):
        a, gate = saved
        return (np.hstack([dy * gate, dy * a * gate * (1 - gate)]),)


class LayerNorm(lb.ops.Op):
    def forward(self, x, gain):
        centred = x - x.mean(axis=1, keepdims=True)
        r = 1 / np.sqrt((centred**2).mean(axis=1, keepdims=True) + 1e-6)
        return gain * r * centred, (r, r * centred, gain)

    def backward(self, saved, dy):
        r, u, gain = saved
        du = gain * dy
        dcentred = r * (du - u * (du * u).mean(axis=1, keepdims=True))
        return dcentred - dcentred.mean(axis=1, keepdims=True), (u * dy).sum(axis=0)


class Swish(lb.ops.Op):
    def forward(self, x):
        gate = 1 / (1 + np.exp(-x))
        return x * gate, (x, gate)

    def backward(self, saved, dy):
        x, gate = saved
        return (dy * gate * (1 + x * (1 - gate)),)  # the bug wrote to dy, which another branch may still need
