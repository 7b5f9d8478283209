"""`%%px` for clusters: ipyparallel's magics, with a cell for all ranks made into a `Cluster.run`."""

import traceback
import weakref
from typing import Any

from ipyparallel.client.magics import ParallelMagics
from IPython.core.error import UsageError

from ..comm.errors import RankError
from .engine import run_cell

_clusters: list[weakref.ref[Any]] = []  # weak, so that a cluster still ends when the notebook drops it


def activate(cluster: Any, shell: Any) -> None:
    _clusters.append(weakref.ref(cluster))
    shell.register_magics(ClusterMagics(shell, None))


def newest() -> Any:
    for reference in reversed(_clusters):
        if (cluster := reference()) and not cluster.closed:
            return cluster
    raise UsageError("%%px needs an open cluster: make one with cluster = lb.Cluster(2)")


class ClusterMagics(ParallelMagics):
    _view: Any

    @property
    def view(self) -> Any:
        """Asking for the client is what starts new ranks, if the last ones are gone."""
        client = newest().client
        if self._view is None or self._view.client is not client:
            self._view = client.direct_view("all")
            self._view.block = True
        return self._view

    @view.setter
    def view(self, view: Any) -> None:
        self._view = view

    def parallel_execute(self, cell: str, block: bool | None = None, **options: Any) -> Any:
        blocking = self.view.block if block is None else block
        if not blocking or self.view.targets != "all" or options.get("save_name"):
            return super().parallel_execute(cell, block, **options)
        try:
            newest().run(run_cell, cell, f"%%px In[{len(self.shell.history_manager.input_hist_raw) - 1}]")
        except (RankError, KeyboardInterrupt) as error:
            lines = traceback.format_exception_only(error)  # the notebook's own stack has only the magic
            error._render_traceback_ = lambda: "".join(lines).splitlines()  # type: ignore[union-attr]
            raise
        return None
