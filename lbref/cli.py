"""The ``lbref`` command. Each subcommand imports what it needs, so it runs without the others' packages."""

import functools
import importlib
import os
import platform
import re
import shlex
import sys
import warnings
from collections.abc import Callable, Iterator
from importlib import metadata
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer
from typer import Argument, Option

from . import __version__
from .backend import BackendUnavailable, get_backend
from .model import Model
from .ops.base import require
from .parallel import RankError
from .viz.style import Table

app = typer.Typer(
    help="LBANN's layers in NumPy, with checked Numba, oneDNN and cuDNN twins.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)

#: What a user can put right. Anything else is a bug, and keeps its traceback.
MISTAKES = (ValueError, OSError, ImportError, NotImplementedError, BackendUnavailable, RankError)
#: What each package is needed for, and the extra that brings it if lbref itself does not.
PACKAGES = {
    "numpy": ("everything", None),
    "numba": ("the fast CPU backends", None),
    "onnx": ("ONNX files", None),
    "safetensors": ("checkpoints", None),
    "scikit-learn": ("the digits", None),
    "matplotlib": ("figures", None),
    "mpi4py": ("real ranks", None),
    "ipyparallel": ("clusters", None),
    "jupyterlab": ("the notebooks", "lab"),
    "ipywidgets": ("widgets", "lab"),
    "torch": ("benchmarks", "peers"),
    "onnxruntime": ("benchmarks", "peers"),
}
FILE_HELP = "A checkpoint, an ONNX file or LBANN prototext."

Strings = list[str] | None
InputDims = Annotated[Strings, Option(help="An input's dims, as in image=1,28,28. Repeatable.")]


def command(function: Callable[..., Any]) -> Callable[..., Any]:
    """A subcommand that reports a user's mistake without a traceback."""

    @functools.wraps(function)
    def run(**arguments: Any) -> None:
        try:
            with warnings.catch_warnings():
                warnings.showwarning = lambda message, *_: _tell(message)
                function(**arguments)
        except MISTAKES as error:
            _tell(error)
            raise typer.Exit(2) from error

    return app.command()(run)


def _tell(message: object) -> None:
    print(f"lbref: {message}", file=sys.stderr)


def finish(passed: bool) -> NoReturn:
    raise typer.Exit(0 if passed else 1)


@command
def demo(
    strict: Annotated[bool, Option("--strict", help="Without MPI or oneDNN, fail their steps.")] = False,
) -> None:
    """Check, compare and train a CNN and a GRU, then split the CNN over two ranks."""
    from .demo import run_demo

    finish(run_demo(strict))


@command
def verify(
    file: Annotated[Path | None, Argument(help=f"{FILE_HELP} Without one, every op's cases run.")] = None,
    backend: Annotated[str, Option(help="The backend to hold to the float64 reference.")] = "auto",
    only: Annotated[Strings, Option(help="Only these cases: GRU, GRU/lengths, 'Conv*'. Repeatable.")] = None,
    input_dims: InputDims = None,
    save: Annotated[Path | None, Option(help="Write the results to a .json or .html file.")] = None,
) -> None:
    """Check a backend on every op and case, or a model's gradients and kernels."""
    from . import verify as checks

    _require_writable(save, ".json", ".html")
    require(not (file and only), "--only selects ops' cases, and does not go with a file")
    require(file or not input_dims, "--input-dims goes with a file")
    if file is None:
        table = checks.verify(backend, only, progress=sys.stderr.isatty())
        print(table)
    else:
        from .zoo import random_batch

        model = _open(file, input_dims, backend)
        batch = random_batch(model.network, 3)
        table = checks.Table(file.name, [checks.gradcheck(model, batch), checks.compare(model, batch)])
        print(*table.rows, sep="\n\n")
    if save:
        table.save(save)
    finish(all(table.rows) if file else table.passed)


@command
def describe(
    file: Annotated[Path, Argument(help=FILE_HELP)],
    backend: Annotated[str, Option(help="The backend whose kernels are shown.")] = "auto",
    input_dims: InputDims = None,
) -> None:
    """List a model's layers, with their dims, weights and kernels."""
    print(_open(file, input_dims, backend).describe())


def _open(file: Path, input_dims: Strings, backend: str) -> Model:
    from .files import open_model

    dims = {}
    for text in input_dims or ():
        found = re.fullmatch(r"(.+)=((?:\d+(?:[,x]\d+)*)?)", text)
        if found is None:
            raise ValueError(f"--input-dims takes a name and sizes, as in image=1,28,28, got {text!r}")
        dims[found[1]] = tuple(map(int, re.findall(r"\d+", found[2])))
    try:
        return open_model(file, dims, backend=backend)
    except ValueError as error:  # its advice is for Python
        raise ValueError(
            re.sub(r"input_dims=\{'(.*)': .*\}", r"--input-dims \1=SIZE,SIZE,...", str(error))
        ) from error


@command
def bench(
    workloads: Annotated[
        Strings, Argument(help="Names, suites, wildcards or all. By default, a few.")
    ] = None,
    vs: Annotated[
        Strings,
        Option(help="reference (the default), numba, onednn, torch, onnxruntime or openvino. Repeatable."),
    ] = None,
    backend: Annotated[str, Option(help="The backend to time.")] = "auto",
    threads: Annotated[int | None, Option(min=1, help="For each contender. By default, all cores.")] = None,
    seconds: Annotated[float, Option(help="How long each contender runs each workload.")] = 1.0,
    compile: Annotated[bool, Option("--compile", help="Make torch.compile a peer too.")] = False,
    json: Annotated[Path | None, Option(help="Write every timing to this file.")] = None,
    plot: Annotated[Path | None, Option(help="Draw the ratios in a .png, .svg or .pdf file.")] = None,
    names: Annotated[bool, Option("--list", help="List the workloads, and run nothing.")] = False,
) -> None:
    """Time lbref beside its peers, each in a process of its own, once they agree."""
    from .bench import run_bench, workload_names

    if names:
        print(*workload_names(workloads or "all"), sep="\n")
        return
    _require_writable(json)
    _require_writable(plot, ".png", ".svg", ".pdf")
    results = run_bench(
        workloads or (), backend, vs or ["reference"], threads, seconds, compile, sys.stderr.isatty()
    )
    print(results)
    if json:
        results.save_json(json)
    if plot:
        results.plot().savefig(plot)
    finish(results.passed)


def _require_writable(path: Path | None, *suffixes: str) -> None:
    """Before a long run, and not after it."""
    if path:
        require(not suffixes or path.suffix in suffixes, f"{path} must end in {' or '.join(suffixes)}")
        require(
            os.access(path.parent, os.W_OK),
            f"cannot write {path}: {path.parent} is no folder you can write to",
        )
        require(not path.is_dir(), f"cannot write {path}: it is a folder")


@command
def info() -> None:
    """Show what is installed, what is missing and how to get it."""
    print(f"lbref {__version__}, Python {platform.python_version()}, {platform.platform()}\n")
    print(Table(["package", "for", "version"], _packages()), end="\n\n")
    print(
        Table(["part", "", "status"], [*_cpu_backend("numba"), *_cpu_backend("onednn"), *_cudnn(), *_mpi()])
    )


def _packages() -> Iterator[tuple[str, ...]]:
    for name, (purpose, extra) in PACKAGES.items():
        try:
            yield name, purpose, metadata.version(name)
        except metadata.PackageNotFoundError:
            yield name, purpose, "missing: pip install " + (f'"lbref[{extra}]"' if extra else name)


def _cpu_backend(name: str) -> list[tuple[str, ...]]:
    try:
        return [(name, *item) for item in get_backend(name).about().items()]
    except BackendUnavailable as error:
        return [(name, "", f"missing: {error}")]


def _cudnn() -> list[tuple[str, ...]]:
    return [("cudnn", *item) for item in importlib.import_module("lbref_cudnn").status().items()]


def _mpi() -> list[tuple[str, ...]]:
    from .ranks.cluster.launch import find_mpiexec

    try:
        return [("MPI", "launcher", *find_mpiexec())]
    except RuntimeError as error:
        return [("MPI", "launcher", f"missing: {error}")]


@command
def notebooks(
    folder: Annotated[Path, Argument(help="Where the notebooks go. It is made if need be.")],
    solutions: Annotated[bool, Option("--solutions", help="Copy the exercises' solutions too.")] = False,
) -> None:
    """Copy the course's notebooks to a folder. A file that is there already is left alone."""
    package = Path(__file__).parent
    source = package / "course" / "notebooks"
    if not source.is_dir():  # in a checkout
        source = package.parent / "notebooks"
    for original in sorted([*source.iterdir(), *(source.glob("solutions/*") if solutions else ())]):
        if original.is_file() and not original.name.startswith("."):
            name = original.relative_to(source)
            print(f"{name}: {_copy_new(original, folder / name)}")
    print(f"Open them with: jupyter lab {shlex.quote(str(folder))}")


def _copy_new(original: Path, target: Path) -> str:
    contents = original.read_bytes()
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        with target.open("xb") as file:
            file.write(contents)
    except FileExistsError:
        return "up to date" if target.read_bytes() == contents else "kept yours, which differs"
    return "copied"
