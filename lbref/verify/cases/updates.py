import numpy as np

from ...ops import AdaGradUpdate, AdamUpdate, RMSpropUpdate, SGDUpdate
from .base import Bad, Case, positive

RATES = [0.3, 0.8, 0.271, 0.003]  # the learn rate, the clipping factor, and Adam's corrections at step 3

CASES: list[Case] = [
    Bad("rates must have shape (4,)", SGDUpdate(), (3,), [0.1], (3,)),
    Bad("weight and state must have shape (3,)", AdamUpdate(), (3,), RATES, (3,), (3,), (2,)),
    Bad("a mean needs a velocity", RMSpropUpdate(), (3,), RATES, (3,), (3,), None, (3,)),
]

for name, w in {"small": (7,), "kernel": (4, 3, 2, 2), "large": (70001,)}.items():
    adam = w, RATES, w, w, positive(*w)
    square = w, RATES, w, positive(*w)
    CASES += [
        Case(name, SGDUpdate(), w, RATES, w),
        Case(f"{name}, momentum", SGDUpdate(0.9, weight_decay=0.1), w, RATES, w, w),
        Case(f"{name}, Nesterov", SGDUpdate(0.9, nesterov=True), w, RATES, w, w),
        Case(name, AdamUpdate(), *adam),
        Case(f"{name}, decays", AdamUpdate(0.8, 0.9, 0.1, 0.2, 0.3), *adam),
        Case(f"{name}, LBANN's eps", AdamUpdate(eps=0.1, eps_before_correction=True), *adam),
        Case(name, RMSpropUpdate(), *square),
        Case(f"{name}, momentum", RMSpropUpdate(0.9, 0.1, 0.8, 0.2), *square, w),
        Case(f"{name}, centered", RMSpropUpdate(0.9, 0.1, 0.8), w, RATES, w, np.full(w, 40.0), w, w),
        Case(name, AdaGradUpdate(), *square),
        Case(f"{name}, decay", AdaGradUpdate(0.1, 0.3, 0.2), *square),
    ]
