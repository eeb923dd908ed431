"""Reading a CSV of numbers with polars, as a program writes it or as a spreadsheet has saved it again."""

import contextlib
import csv
import functools
import re
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TextIO

import charset_normalizer
import polars as pl

type RenameColumns = Callable[[list[str]], list[str]]

LINE = "(line)"  # the column with each row's line number in the file
# In characters. As text, all cells of a long log would take several times the memory of their numbers.
CHUNK_SIZE = 2**23
MAX_TITLE_LINES = 1000
# Text that stands for a number or for null. A spreadsheet reads "-inf" as a formula, and saves an error code.
CELL_ALIASES: dict[str, str | None] = dict.fromkeys(["", "-", "na", "n/a", "#n/a", "none", "null", "```"])
CELL_ALIASES |= {"true": "1", "yes": "1", "false": "0", "no": "0"}
CELL_ALIASES |= dict.fromkeys(["#name?", "#num!", "#value!", "#div/0!"], "nan")
GROUPED_NUMBER = r"^[-+(]?[1-9]\d{{0,2}}(?:[{}]\d{{3}})+"
ARRAY_PREFIX = r"^\s*(?:\[|(?:array|tensor)\()"
# The first line of a Monitor file, which recurs where files were concatenated.
MONITOR_COMMENT = re.compile(r'^\ufeff?"?#\{.*', re.MULTILINE)


class NoHeaderError(ValueError):
    """The error for a file that has no header with the required columns."""


def read_table(
    path: Path,
    required: Collection[str],
    requested: Collection[str],
    rename: RenameColumns = list,
    is_complete: bool = False,
    text_columns: Collection[str] = (),
    default_header: Collection[str] = (),
) -> pl.DataFrame:
    """Return the `requested` columns that exist, below the first line with all `required` ones.

    Column names are normalised and passed through `rename`. Cells become numbers, lists of numbers where they
    hold an array, or null where they are empty; `text_columns` stay text. Unless `is_complete`, the file is a
    log: its last line may be partial, and a row is kept only if it has the first `required` column. A file
    whose first row is numbers gets `default_header`.
    """
    with open_text(path) as file:
        parser = _TableParser(path, [*required], rename, is_complete, text_columns)
        if not parser.find_header(file, default_header):
            return pl.DataFrame(schema=dict.fromkeys([LINE, *required], pl.Float64))
        indices_by_name = {
            name: [index for index, other in enumerate(parser.names) if other == name] for name in requested
        }
        parse = functools.partial(
            parser.parse,
            indices_by_name={name: indices for name, indices in indices_by_name.items() if indices},
        )
        with ThreadPoolExecutor(1) as pool:  # One chunk is parsed while the next is read.
            chunks = [*pool.map(parse, _read_chunks(file), buffersize=1)]
    return pl.concat([chunk for chunk in chunks if len(chunk)] or chunks[:1], rechunk=False)


def read_header(path: Path, required: Collection[str], rename: RenameColumns) -> list[str]:
    """Return the column names, after `rename`, of the header that `read_table` finds in a complete file."""
    with open_text(path) as file:
        parser = _TableParser(path, [*required], rename, is_complete=True, text_columns=())
        parser.find_header(file, default_header=())
    return parser.names


def open_text(path: Path) -> TextIO:
    """Open a text file in the encoding that its first bytes suggest."""
    with path.open("rb") as start:
        guesses = charset_normalizer.from_bytes(start.read(2**16))
    # Among numbers, one UTF-8 minus sign scores better as three letters of some legacy code page.
    guess = max(guesses, key=lambda guess: guess.encoding == "utf_8", default=None)
    encoding = guess.encoding if guess and guess.encoding not in ("ascii", "utf_8") else "utf-8-sig"
    return path.open(encoding=encoding, errors="replace")


def normalize_column_name(cell: str) -> str:
    """Lowercase `cell`, strip its quotes, and join its words with underscores."""
    return re.sub(r"[\s_-]+", "_", cell.strip("\ufeff").strip().strip('"').lower())


def _starts_with_numbers(cells: list[str], count: int) -> bool:
    return len(cells) >= count and all(
        re.fullmatch(r"[-+]?\d[-+\d.,eE]*", cell.strip()) for cell in cells[:count]
    )


def _read_chunks(file: TextIO) -> Iterator[str]:
    """Yield about CHUNK_SIZE characters at a time, ending at a line break outside any quoted cell."""
    text = file.read(CHUNK_SIZE)
    while True:
        parts = [text, file.readline()]
        # Searching is faster than counting, and most chunks have no quote.
        quote_count = sum(part.count('"') for part in parts if '"' in part)
        while quote_count % 2 and (line := file.readline()):
            parts.append(line)
            quote_count += line.count('"')
        yield "".join(parts)
        if not (text := file.read(CHUNK_SIZE)):
            return


class _TableParser:
    """The state of parsing one file: its header, separator, decimal mark and line count."""

    def __init__(
        self,
        path: Path,
        required: list[str],
        rename: RenameColumns,
        is_complete: bool,
        text_columns: Collection[str],
    ) -> None:
        self._path, self._required, self._rename, self._is_complete = path, required, rename, is_complete
        self._text_columns, self._line_count = text_columns, 0
        self._examples_by_mark: dict[str, str] = {}  # for each decimal mark, a cell that proves it

    def find_header(self, file: TextIO, default_header: Collection[str]) -> bool:
        """Read `file` up to its header. Return False for a log whose header is still being written."""
        widest_row: list[str] = []
        while self._line_count < MAX_TITLE_LINES and (line := file.readline(csv.field_size_limit())):
            self._line_count += 1
            for separator in sorted(",;\t|", key=line.count, reverse=True):
                cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
                if names := self._parse_header(cells):
                    self.names, self._separator = names, separator
                    return True
                if (
                    default_header
                    and self._line_count == 1
                    and _starts_with_numbers(cells, len(default_header))
                ):
                    self.names = [*default_header, *[""] * (len(cells) - len(default_header))]
                    self._separator, self._line_count = separator, 0
                    file.seek(0)
                    return True
                widest_row = max(widest_row, cells, key=len)
            if self._line_count == 1 and not self._is_complete and re.fullmatch(r"[\w/,]+", line):
                return False
        raise NoHeaderError(
            f"{self._path} has no header with the column {' and '.join(self._required)}. "
            f"Its columns seem to be: {', '.join(cell.strip()[:40] for cell in widest_row[:30])}"
        )

    def parse(self, text: str, indices_by_name: dict[str, list[int]]) -> pl.DataFrame:
        """Parse one chunk into a table with the columns in `indices_by_name`.

        A name can have several indices, because old SB3 logs spell one column in two ways.
        """
        if "#{" in text:
            text = MONITOR_COMMENT.sub("", text)
        last_line = text[text.rfind("\n") + 1 :]
        is_partial = last_line.count(self._separator) < len(self.names) - 1 or re.search(
            r"(?:\d[.e]|[-+])$", last_line
        )
        text = text.removesuffix(last_line) if is_partial and not self._is_complete else text
        name_by_index = {str(index): name for name, indices in indices_by_name.items() for index in indices}
        cells = None
        if self._separator == "," and '"' not in text:  # Every number then has a decimal point, if any mark.
            self._examples_by_mark.setdefault(".", "the cells without quotes")
            with contextlib.suppress(ValueError):
                cells = self._read_cells(
                    text, [index for index, name in name_by_index.items() if name not in self._text_columns]
                )
        if cells is None:
            cells = self._drop_repeated_headers(self._read_cells(text, []))
        self._line_count += text.count("\n")
        if not self._is_complete:
            keys = (pl.col(str(index)) for index in indices_by_name[self._required[0]])
            cells = cells.filter(pl.any_horizontal(key.is_not_null() for key in keys))
        width = len(self.names)
        if len(overlong_rows := cells.filter(pl.col(str(width)).is_not_null())):
            raise ValueError(
                f"line {overlong_rows[LINE][0]} of {self._path} has more than the header's {width} cells"
            )

        string_columns = [
            index
            for index, name in name_by_index.items()
            if cells[index].dtype == pl.String and name not in self._text_columns
        ]
        array_columns = [index for index in string_columns if cells[index].str.contains(ARRAY_PREFIX).any()]
        mark = self._detect_decimal_mark(
            cells, [index for index in string_columns if index not in array_columns]
        )
        cells = cells.with_columns(
            self._parse_numbers(cells, index, name_by_index[index], None if index in array_columns else mark)
            for index in string_columns
        )
        for name, indices in indices_by_name.items():
            if any((cells[str(indices[0])] != cells[str(index)]).any() for index in indices[1:]):
                raise ValueError(f"{self._path} has more than one column {name}")
        table = cells.select(
            LINE, *(pl.coalesce(map(str, indices)).alias(name) for name, indices in indices_by_name.items())
        )
        return table.filter(pl.any_horizontal(pl.exclude(LINE).is_not_null())) if self._is_complete else table

    def _parse_header(self, cells: Collection[str | None]) -> list[str]:
        """Return the column names if `cells` include all required ones, or else an empty list."""
        names = self._rename([normalize_column_name(cell or "") for cell in cells])
        return names if set(self._required) <= set(names) else []

    def _read_cells(self, text: str, numeric_columns: list[str]) -> pl.DataFrame:
        """Split `text` into columns named by index, plus one for any cell beyond the header's width."""
        schema = {
            str(index): pl.Float64 if str(index) in numeric_columns else pl.String
            for index in range(len(self.names) + 1)
        }
        content = f"{self._separator.join(schema)}\n{text}".encode()
        try:
            cells = pl.read_csv(content, separator=self._separator, schema=schema, truncate_ragged_lines=True)
        except pl.exceptions.PolarsError as error:
            raise ValueError(f"cannot read {self._path}: {str(error).splitlines()[0]}") from None
        strings, line = pl.col(pl.String), pl.int_range(self._line_count + 1, self._line_count + 1 + pl.len())
        if '"' in text:
            line_breaks = pl.sum_horizontal(strings.str.count_matches("\n", literal=True))
            line += line_breaks.cum_sum() - line_breaks
        return cells.with_columns(strings.str.strip_chars().replace("", None), line.alias(LINE))

    def _drop_repeated_headers(self, cells: pl.DataFrame) -> pl.DataFrame:
        """Remove the header rows of concatenated files. Raise ValueError if one has other columns."""
        key = str(self.names.index(self._required[0]))
        candidates = cells.filter(pl.col(key).str.contains(r"^\W?[A-Za-z]")).unique(
            key, keep="first", maintain_order=True
        )
        for row in candidates.head(MAX_TITLE_LINES).iter_rows(named=True):
            if self._parse_header([row[str(i)] for i in range(len(self.names))]):
                is_same = pl.col(key).eq_missing(row[key])
                for *other_cells, _, line in cells.filter(is_same).iter_rows():
                    if self._parse_header(other_cells) != self.names:
                        raise ValueError(
                            f"line {line} of {self._path} is a second header, with its columns in another "
                            "order: keep the two parts in separate files"
                        )
                cells = cells.filter(~is_same)
        return cells

    def _detect_decimal_mark(self, cells: pl.DataFrame, columns: list[str]) -> str:
        """Return the file's decimal mark, or an empty string if no cell so far has one.

        A cell such as 1,234 is ambiguous, but other cells nearly always resolve it.
        """
        if not columns:
            return "."
        text, ambiguous_cell = pl.col("value"), ""
        values = cells.unpivot(columns, index=LINE).drop_nulls().select("value", LINE)
        for mark in ".,":
            candidates = values.filter(text.str.contains(rf"[{mark}]\d[^.,]*$"))
            is_grouped = text.str.contains(GROUPED_NUMBER.format(mark) + r"[)%]?$")
            for cell, line in candidates.filter(~is_grouped).head(1).iter_rows():
                self._examples_by_mark.setdefault(mark, f"{cell!r} in line {line}")
            for cell, line in (
                candidates.filter(is_grouped, text.str.count_matches(f"[{mark}]") == 1).head(1).iter_rows()
            ):
                ambiguous_cell = f"{cell!r} in line {line}"
        if len(self._examples_by_mark) == 2:
            examples = " and ".join(self._examples_by_mark.values())
            raise ValueError(f"{self._path} mixes decimal points and commas: {examples}")
        if ambiguous_cell and not self._examples_by_mark:
            raise ValueError(
                f"{ambiguous_cell} of {self._path} is ambiguous: save it without thousands separators"
            )
        return next(iter(self._examples_by_mark), "")

    def _parse_numbers(self, cells: pl.DataFrame, column: str, name: str, mark: str | None) -> pl.Series:
        """Convert `column` to floats with the decimal `mark`.

        If `mark` is None, each cell is an array as Python, NumPy or torch prints it.
        """
        text = cells[column].str.to_lowercase()
        if mark is None:
            entries = text.str.replace_all(r"dtype=[\w.]+|[a-z][\w.]*\(", " ").str.extract_all(
                r"[^\s,;\[\]()]+"
            )
            numbers = entries.list.eval(
                pl.element().replace({"true": "1", "false": "0"}).cast(float, strict=False)
            )
            is_invalid = numbers.list.eval(pl.element().is_null()).list.any()
        else:
            text = text.str.replace_all(r"[\s'’]", "").str.replace("−", "-").replace(CELL_ALIASES)
            for separator in {".", ","} - {mark}:
                is_grouped = text.str.contains(GROUPED_NUMBER.format(separator) + r"(?:$|[^\d])")
                text = text.str.replace_all(separator, "", literal=True).zip_with(
                    is_grouped.fill_null(False), text
                )
            normalized = text.str.replace(r"^\((.*)\)$", "-$1").str.strip_suffix("%")
            if mark == ",":  # Any remaining point is invalid.
                normalized = normalized.str.replace(".", "?", literal=True).str.replace(",", ".")
            numbers = normalized.cast(float, strict=False) / (1 + 99 * text.str.ends_with("%").cast(float))
            is_invalid = numbers.is_null() & text.is_not_null()
        for cell, line in cells.filter(is_invalid).select(column, LINE).head(1).iter_rows():
            raise ValueError(f"{name} is {cell[:40]!r} in line {line} of {self._path}; expected a number")
        return numbers.alias(column)
