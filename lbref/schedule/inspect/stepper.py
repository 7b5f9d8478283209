"""A run as a figure with a slider."""

from typing import Any

import numpy as np

from ...layers import UnknownName
from ...viz.graph import plot_frame
from ...viz.widgets import Explorer
from ..compile.steps import FORWARD
from .describe import boxes
from .frames import Frame
from .run import Run


def stepper(run: Run, start: str | None) -> Explorer:
    graph = boxes(run.engine)
    names = {box.name for box in graph}
    frames = {f"{frame.layer}, {frame.phase}": frame for frame in run.steps() if frame.layer in names}

    def draw(step: str) -> Any:
        return plot_frame(graph, frames[step].layer, frames[step].phase, _tensors(frames[step]))

    if start is not None and start not in frames:
        raise UnknownName.among("step", start, frames)
    return Explorer(draw, {"step": list(frames)}, step=start or next(iter(frames)))


def _tensors(frame: Frame) -> dict[str, Any]:
    """What the layer read and wrote, for the first sample; and its weights' gradients, which all share."""
    if frame.phase == FORWARD:
        shown = {name: (f"input: {name}", x) for name, x in frame.inputs.items()}
        shown[frame.layer] = "output", frame.output
    else:
        shown = {frame.layer: ("error signal", np.asarray(frame.error_signal))}
        shown |= {name: (f"gradient of {name}", x) for name, x in frame.input_gradients.items()}
    layers = frame.run.network.layers
    samples = {title: x.take(0, layers[name].batch_axis) for name, (title, x) in shown.items()}
    tensors = samples | {f"gradient of {key}": x for key, x in frame.weight_gradients.items()}
    return {f"{title}\n{x.shape or 'one number'}": x for title, x in tensors.items()}
