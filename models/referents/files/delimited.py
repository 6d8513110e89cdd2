"""Rows of cells from text files, in the dialects of R, pandas and spreadsheets."""

import re
import unicodedata
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from charset_normalizer import from_bytes

from .cells import unescape_formula

MAX_FILE_BYTES = 256 * 2**20
SEPARATORS = "\t;|, "
"""In order of preference: a comma or a space may also be part of a cell."""
DECIMAL_COMMA_SEPARATORS = "\t;"
"""Spreadsheets use these in locales where `1.234` is an integer."""

# Unlike the csv module, this takes a quote for a plain character unless it encloses a whole cell.
_CELL_PATTERN = r"""(?x) [ ]*+
    (?: "((?:\\"|[^"\n])*+)" [ ]*?   # R's write.table escapes a quote with a backslash,
      | "((?:[^"]++|"")*+)" [ ]*?    # and all others double it.
      | ([^"\n]* | [^{0}\n]*)        # Several cells without quotes, or one with stray ones.
    ) ([{0}\n])"""


class Row(NamedTuple):
    line: int
    cells: list[str]
    """Without surrounding spaces or formula escapes, and without the empty cells that end the row."""
    quoted: set[int]
    """The indices of the cells that were in quotes."""
    has_unclosed_quote: bool
    """Whether a quoted cell spans lines that look like rows of the table."""


def read_rows(
    path: Path, encoding: str | None, score_rows: Callable[[list[Row]], int]
) -> tuple[list[Row], str]:
    """Return a file's non-empty rows, and the separator that maximizes `score_rows` on its first rows."""
    if (size := path.stat().st_size) > MAX_FILE_BYTES:
        raise ValueError(f"{path} has {size >> 20} MB, and the limit is {MAX_FILE_BYTES >> 20} MB.")
    encodings = [encoding.removesuffix("-sig")] if encoding else ["utf_8", "utf_16", "cp1252"]
    # The library scores nonce words and phonetic symbols as mojibake, so only validity and this order count.
    decodings = from_bytes(path.read_bytes(), cp_isolation=encodings, threshold=100)
    decoded = min(decodings, key=lambda decoding: decoding.encoding == "cp1252", default=None)
    if decoded is None or "\0" in (text := str(decoded)):
        raise ValueError(f"{path} is not {' or '.join(encodings)} text. Save it as CSV in UTF-8.")
    text = unicodedata.normalize("NFC", re.sub("\r\n?", "\n", text).replace("\xa0", " ")) + "\n"
    text = re.sub(r"\Asep=.\n", "\n", text)
    # numpy.savetxt writes its header as a comment.
    text = re.sub(r"\A((?:# .*\n)*)# (?=.*\n[-\d])", r"\1", text)
    separator = max(
        SEPARATORS, key=lambda separator: score_rows(list(islice(_parse_rows(text, separator), 30)))
    )
    if not (rows := list(_parse_rows(text, separator))):
        raise ValueError(f"{path} is empty.")
    if lines := [row.line for row in rows if row.has_unclosed_quote]:
        raise ValueError(
            f"{path}, line {lines[0]}: a quoted cell includes the next row. Add the closing quote."
        )
    if "'" in text:
        rows = [row._replace(cells=list(map(unescape_formula, row.cells))) for row in rows]
    indent = min(next(i for i, cell in enumerate(row.cells) if cell) for row in rows)
    return [row._replace(cells=row.cells[indent:]) for row in rows] if indent else rows, separator


def _parse_rows(text: str, separator: str) -> Iterator[Row]:
    line, cells, quoted = 1, [], set()
    for match in re.finditer(_CELL_PATTERN.format(separator), text):
        escaped, doubled, unquoted, end = match.groups()
        if unquoted is None:
            quoted.add(len(cells))
            cells.append(escaped.replace('\\"', '"') if doubled is None else doubled.replace('""', '"'))
        else:
            cells += unquoted.split(separator.strip(" ") or None)
        if end == "\n":
            multiline_cells = {i: cells[i] for i in quoted if "\n" in cells[i]}
            has_unclosed_quote = any(
                cell.count(separator) >= len(cells) - 1 and cell.rpartition("\n")[2].count(separator) >= i
                for i, cell in multiline_cells.items()
            )
            cells = [cell.strip() for cell in cells]
            while cells and not cells[-1]:
                cells.pop()
            is_comment = cells[:1] == ["#"] if separator == " " else len(cells) == 1 and cells[0][:2] == "# "
            if cells and (quoted or not is_comment):
                yield Row(line, cells, quoted, has_unclosed_quote)
            line, cells, quoted = (
                line + 1 + sum(cell.count("\n") for cell in multiline_cells.values()),
                [],
                set(),
            )
