"""A figure with sliders. The picture is an ordinary output, so it outlives the kernel."""

from collections.abc import Callable, Mapping, Sequence
from html import escape
from importlib.util import find_spec
from typing import Any

from .style import png

#: JupyterLab puts an error message in place of a widget whose kernel has gone. This hides that message
#: beside our note, and hides the note while the sliders work.
STYLE = """<style>
.jp-OutputArea:has(.lbref-note) .jp-OutputArea-output.jupyter-widgets:not(:has(*)),
.jp-OutputArea:has(.widget-slider) .lbref-note {display: none}
</style>"""


class Explorer:
    """Shows ``draw(**settings)``, with a slider over the ``choices`` for each setting.

    A slider begins at its value in ``start``, or else at its first. If ``draw`` raises a ``ValueError``, its
    message is shown above the last picture.
    """

    def __init__(self, draw: Callable[..., Any], choices: Mapping[str, Sequence[Any]], **start: Any) -> None:
        self.draw, self.choices = draw, choices
        self.start = {name: values[0] for name, values in choices.items()} | start

    def figure(self, **settings: Any) -> Any:
        """The picture for some position of the sliders."""
        return self.draw(**self.start | settings)

    def widget(self, show: Callable[[bytes], Any]) -> Any:
        """A box of the sliders and a line for messages. When one moves, ``show`` gets the new picture."""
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
        message = w.Label()

        def redraw(_: Any) -> None:
            try:
                show(png(self.draw(**{name: slider.value for name, slider in sliders.items()})))
                message.value = ""
            except ValueError as error:
                message.value = f"No new picture: {error}"

        for slider in sliders.values():
            slider.observe(redraw, "value")
        return w.VBox([w.HBox(list(sliders.values()), layout={"flex_flow": "wrap"}), message])

    def _ipython_display_(self) -> None:
        from IPython.display import DisplayHandle, Image, display

        first, picture = Image(png(self.figure())), DisplayHandle()
        if find_spec("ipywidgets"):
            sliders = self.widget(lambda new: picture.update(Image(new)))
            display(sliders._repr_mimebundle_() | {"text/plain": ""}, raw=True)
            note = f"Run this cell in Jupyter to move the sliders: {', '.join(self.choices)}."
        else:
            note = "Install ipywidgets to get sliders for this picture."
        page = f'{STYLE}<small class="lbref-note">{escape(note)}</small>'
        display({"text/html": page, "text/plain": note}, raw=True)
        picture.display(first)

    def __repr__(self) -> str:
        return f"<a figure with sliders for {', '.join(self.choices)}>"
