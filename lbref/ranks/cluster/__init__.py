"""Real ranks from a notebook.

`Cluster` is the front. `launch` and `slurm` start the processes, each under a `keeper`; `shipping` packs a
call, `engine` makes it on each rank, and `run` follows it. `magic` makes a `%%px` cell such a call.
ipyparallel is loaded when a cluster starts.
"""

from .cluster import Cluster

__all__ = ["Cluster"]
