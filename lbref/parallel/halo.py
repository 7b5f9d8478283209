"""The inputs that a rank needs follow from the outputs that it owns, whatever the window."""

from collections.abc import Iterator
from dataclasses import replace

from ..ops.base import Range
from ..ops.boxes import Box, volume
from ..ops.window import Axis, Window


def reach(axis: Axis, outputs: Range) -> Range:
    """What a block of windows covers, padding included.

    It runs on to where the next window starts, or to the end, so that inputs which a stride skips stay with
    their block. Then blocks that line up need no copy.
    """
    first, last = axis.input_range(*outputs)
    if outputs[1] == axis.outputs:
        return first, axis.inputs + axis.after
    return first, max(last, outputs[1] * axis.stride - axis.before)


def needed(window: Window, outputs: Box) -> Box:
    """The inputs for a box of outputs. What a rank does not own of them is its halo."""
    return tuple(_within(reach(axis, block), (0, axis.inputs)) for axis, block in zip(window, outputs))


def padding(window: Window, outputs: Box, inputs: Box) -> Box:
    """The zeros to put before and after the ``inputs`` at hand, for them to give just these ``outputs``."""
    pads = []
    for axis, block, (start, stop) in zip(window, outputs, inputs):
        first, last = reach(axis, block)
        pads.append((start - first, last - stop) if start < stop else (last - first, 0))
    return tuple(pads)


def slabs(owned: Box, needs: Box) -> Iterator[Box]:
    """The halo around ``owned``: a box before it and one after it along each axis, corners included."""
    for i, ((first, last), (start, stop)) in enumerate(zip(needs, owned)):
        yield (*owned[:i], (first, start), *needs[i + 1 :])
        yield (*owned[:i], (stop, last), *needs[i + 1 :])


def touching(window: Window, outputs: Box, inputs: Box) -> Box | None:
    """Those of ``outputs`` whose windows reach into ``inputs``."""
    box = tuple(_within(_readers(axis, part), own) for axis, own, part in zip(window, outputs, inputs))
    return box if volume(box) and volume(inputs) else None


def taps(window: Window, outputs: Box, inputs: Box) -> Box:
    """The kernel without its outer taps that miss ``inputs`` in all of these windows."""
    box = []
    for axis, (first, last), (start, stop) in zip(window, outputs, inputs):
        early = start - axis.input_range(last - 1, last)[0]
        late = axis.input_range(first, first + 1)[1] - stop
        box.append((max(early, 0) // axis.dilation, axis.kernel - max(late, 0) // axis.dilation))
    return tuple(box)


def narrowed(window: Window, taps: Box) -> Window:
    """The same windows, with only some taps of the kernel."""
    return Window(
        replace(
            a,
            kernel=stop - start,
            before=a.before - start * a.dilation,
            after=a.after - (a.kernel - stop) * a.dilation,
        )
        for a, (start, stop) in zip(window, taps)
    )


def stamping(window: Window, outputs: Box) -> Box:
    """For a deconvolution, whose window runs backwards: the inputs that are stamped on a box of outputs."""
    box = []
    for axis, block in zip(window, outputs):
        first, last = _readers(axis, block)
        # Where a stride leaves gaps, the stamp before the gap is taken too: cropping cannot be negative.
        first = min(first, (block[0] + axis.before) // axis.stride, axis.outputs - 1)
        box.append(_within((first, last), (0, axis.outputs)))
    return tuple(box)


def cropping(window: Window, outputs: Box, inputs: Box) -> tuple[Box, tuple[int, ...]]:
    """The ``padding`` and ``output_padding`` with which a deconvolution of ``inputs`` gives ``outputs``."""
    crops, extra = [], []
    for axis, (start, stop), block in zip(window, outputs, inputs):
        first, last = axis.input_range(*block)
        crops.append((start - first, max(last - stop, 0)))
        extra.append(max(stop - last, 0))
    return tuple(crops), tuple(extra)


def _readers(axis: Axis, inputs: Range) -> Range:
    """The windows that overlap a range of inputs, as if there were windows without end."""
    start, stop = (bound + axis.before for bound in inputs)
    return (start - axis.span) // axis.stride + 1, (stop - 1) // axis.stride + 1


def _within(bounds: Range, limits: Range) -> Range:
    start, stop = (min(max(bound, limits[0]), limits[1]) for bound in bounds)
    return start, stop
