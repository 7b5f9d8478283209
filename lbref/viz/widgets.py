"""A figure with sliders. Where no widget can run, as in the book, its first picture stands in."""

from base64 import b64encode
from collections.abc import Callable, Mapping, Sequence
from importlib.util import find_spec
from typing import Any

from .style import png


class Explorer:
    """Shows ``draw(**settings)``, with a slider over the ``choices`` for each setting.

    A slider begins at its value in ``start``, or else at its first. If ``draw`` raises a ``ValueError``, the
    message takes the picture's place.
    """

    def __init__(self, draw: Callable[..., Any], choices: Mapping[str, Sequence[Any]], **start: Any) -> None:
        self.draw, self.choices = draw, choices
        self.start = {name: values[0] for name, values in choices.items()} | start

    def figure(self, **settings: Any) -> Any:
        """The picture for some position of the sliders."""
        return self.draw(**self.start | settings)

    def widget(self) -> Any:
        """A box of the sliders, a line for messages, and the picture."""
        import ipywidgets as w

        sliders = {
            name: w.SelectionSlider(
                options=list(values),
                value=self.start[name],
                description=name.replace("_", " "),
                continuous_update=False,
                layout={"width": "22em" if len(self.choices) > 1 else "44em"},
                style={"description_width": "7em"},
            )
            for name, values in self.choices.items()
        }
        message, picture = w.Label(), w.Image(layout={"max_width": "100%", "align_self": "flex-start"})

        def redraw(_: Any = None) -> None:
            try:
                picture.value = png(self.draw(**{name: slider.value for name, slider in sliders.items()}))
                message.value, picture.layout.visibility = "", "visible"
            except ValueError as error:
                message.value, picture.layout.visibility = str(error), "hidden"

        for slider in sliders.values():
            slider.observe(redraw, "value")
        redraw()
        return w.VBox([w.HBox(list(sliders.values()), layout={"flex_flow": "wrap"}), message, picture])

    def _repr_mimebundle_(self, **_: Any) -> dict[str, Any]:
        live = self.widget()._repr_mimebundle_() if find_spec("ipywidgets") else {}
        return live | {"image/png": b64encode(png(self.figure())).decode(), "text/plain": repr(self)}

    def __repr__(self) -> str:
        return f"<a figure with sliders for {', '.join(self.choices)}>"
