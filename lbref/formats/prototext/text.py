"""From files to one message. Protobuf parses them; this finds the lines, and what is to be passed over."""

import codecs
import json
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from google.protobuf import text_format

from ...ops.base import require
from ..contents import reading
from ..disk import PathLike, read_at_most
from .schema import CALLBACKS, OPERATORS, POOL, REFUSED, SKIPPED, WATCHERS, message

MAX_BYTES = 2**26
#: LBANN takes the inputs' dims from its data reader. Our export notes them in a comment.
DIMS_COMMENT = "# input_dims: "
LANDMARKS = re.compile(
    r"""\#.* | "(?:\\.|[^"\\\n])*+"? | '(?:\\.|[^'\\\n])*+'?     # comments and strings may hold anything
      | \b(?P<word>[A-Za-z_]\w*+) | (?P<open>[{<]) | (?P<close>[}>])""",
    re.VERBOSE,
)


@dataclass
class Document:
    proto: Any = field(default_factory=lambda: message("LbannPB"))
    #: For "layer", "weights" and so on: the file and line at which each such message begins.
    places: dict[str, list[tuple[Path, int]]] = field(default_factory=dict)
    skipped: list[str] = field(default_factory=list)
    #: What is not supported, and the places that have it.
    refused: dict[str, list[str]] = field(default_factory=dict)
    input_dims: dict[str, Any] = field(default_factory=dict)

    def place(self, kind: str, index: int = 0) -> str:
        """Where a message begins, if the document came from files."""
        return "{}, line {}".format(*self.places[kind][index]) if kind in self.places else kind

    @contextmanager
    def noting(self, place: str, what: str = "") -> Iterator[None]:
        """Reading one part of the file. If that is not supported, reading goes on with the next."""
        with reading(place):
            try:
                yield
            except NotImplementedError as error:
                self.refused.setdefault(f"{what}: {error}" if what else str(error), []).append(place)

    @contextmanager
    def refusing(self) -> Iterator[None]:
        """Ends with one error for all that has been noted. That comes before any complaint about the rest."""
        try:
            yield
        except ValueError:
            if not self.refused:
                raise
        if self.refused:
            lines = [
                f"- {what} ({at[0]}{f', and {len(at) - 1} more' * (len(at) > 1)})"
                for what, at in self.refused.items()
            ]
            raise NotImplementedError("\n".join(["lbref does not support:", *lines]))


def parse(paths: Iterable[PathLike], skip: Collection[str] = ()) -> Document:
    """LBANN often keeps the model, the optimizer and the reader in separate files.

    ``skip`` names callbacks and training algorithms to pass over.
    """
    document = Document()
    for path in map(Path, paths):
        with reading(str(path)):
            text = _decode(read_at_most(MAX_BYTES, path))
            if text.startswith(DIMS_COMMENT):
                document.input_dims |= json.loads(text.partition("\n")[0].removeprefix(DIMS_COMMENT))
        try:
            part = text_format.Parse(
                _scan(text, path, document, skip), message("LbannPB"), descriptor_pool=POOL
            )
        except text_format.ParseError as error:
            # Protobuf may quote the whole line, which can be megabytes of values.
            reason = re.sub(r"^\d+:\d+ : ('.*': )?", "", str(error), flags=re.DOTALL)[:300]
            raise ValueError(f"{path}, line {error.GetLine() or text.count(chr(10)) + 1}: {reason}") from None
        document.proto.MergeFrom(part)
    return document


def _decode(data: bytes) -> str:
    """Windows programs write UTF-16, a byte-order mark or the Western code page, and end lines in CR LF."""
    try:
        text = data.decode(
            "utf-16" if data[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig"
        )
    except UnicodeDecodeError:
        text = data.decode("cp1252", errors="replace")
    require("\0" not in text, "it is not a text file")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _scan(text: str, path: Path, document: Document, skip: Collection[str]) -> str:
    """Note where messages begin, and return ``text`` with nothing but line breaks in those passed over."""
    pieces, kept, line, counted = [], 0, 1, 0
    word, start, nesting = "", 0, list[str]()
    passing = None  # the depth of the outermost message that is being passed over
    for match in LANDMARKS.finditer(text):
        if match["word"]:
            word, start = match["word"], match.start()
        elif match["open"]:
            line, counted = line + text.count("\n", counted, match.start()), match.start()
            require(len(nesting) < 64, f"{path}, line {line}: messages are nested too deeply")
            what, refused = _passed_over(word, nesting, passing is not None, skip)
            if refused:
                document.refused.setdefault(what, []).append(f"{path}, line {line}")
            elif what:
                document.skipped.append(f"{what} (line {line})")
            if passing is None:
                known = nesting[-1:] != ["parameters"] or word in OPERATORS
                require(known, f"{path}, line {line}: LBANN has no operator {word}")
                document.places.setdefault("/".join([*nesting, word]), []).append((path, line))
                opening = text[max(start, kept) : match.end()]
                if what:
                    passing = len(nesting)
                    opening = opening.replace(word, "other", 1) if nesting[-1:] == ["callback"] else opening
                pieces += [text[kept:start], opening]
                kept = match.end()
            nesting.append(word)
        elif match["close"] and nesting:
            word = nesting.pop()  # in a list of messages, the next one has the same name
            if passing == len(nesting):
                pieces.append("\n" * text.count("\n", kept, match.start()))
                kept, passing = match.start(), None
    require(
        not nesting, f"{path}, line {text.count(chr(10)) + 1}: the file ends inside {' > '.join(nesting)}"
    )
    return "".join([*pieces, text[kept:]])


def _passed_over(word: str, nesting: list[str], inside: bool, skip: Collection[str]) -> tuple[str, bool]:
    """What to call a message that is not read, and whether it is refused. It may be ``inside`` another."""
    if nesting[-1:] == ["callback"]:
        harmless = word in WATCHERS or word in skip
        honoured = word in CALLBACKS and not harmless and not inside
        return ("", False) if honoured else (f"callback {word}", not harmless)
    if nesting[-2:] == ["training_algorithm", "parameters"] and word != "SGD":
        return f"training algorithm {word}", word not in skip
    if not inside and word in REFUSED:
        return f"{nesting[-1] if nesting else 'message'} {word}", True
    return word * (not inside and word in SKIPPED), False
