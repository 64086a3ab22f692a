"""CSV, TSV, JSON Lines and JSON arrays of records."""

import copy
import csv
import io
import itertools
import json
import re
import shutil
import statistics
import uuid
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any

import chardet
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv as arrow_csv

from tsmix._src.files import arrow, cells, harness, names
from tsmix._src.files.table import Added, Changes, ReadOptions, Table, require_limit, text_fields

MAX_LINE = 2**24  # characters
# A table holds too little prose to tell one code page from another.
_ENCODINGS = ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
_AS_RECORDS = 'write an object for each row, as pandas does with to_json(orient="records")'
# What stands between a cell's quotes, by the mark that escapes a quote. Spark's is a backslash.
_QUOTED = {'"': '(?:[^"]|"")*+', "\\": r'(?:[^"\\]|\\.)*+'}


def open_text(file: IO[bytes], options: ReadOptions, progress: Callable | None) -> Table:
    text = _Text(file, options.encoding or _encoding(file), progress)
    opening = next(filter(_is_content, text.lines(cut=True)), "").strip()
    if re.match(r"\{|\[\s*([\[{]|$)", opening):
        return JsonTable(text, is_array=opening[0] == "[")
    return DelimitedTable(text, options)


def read_cells(file: IO[bytes]) -> list[list[str]]:
    """A small table's rows, with no guess at what they mean. Empty rows and columns are dropped."""
    require_limit(file.seek(0, 2), "bytes of costs")
    file.seek(0)
    lines = list(filter(_is_content, _Text(file, _encoding(file), None).lines()))
    try:
        rows = [list(map(str.strip, x)) for x in _reader(lines, _delimiter(lines[:9], ",;\t|"))]
    except csv.Error as error:
        raise ValueError(f"it is not CSV ({error})") from error
    used = {place for row in rows for place, cell in enumerate(row) if cell}
    return [[x for place, x in enumerate(row) if place in used] for row in rows if any(row)]


def _encoding(file: IO[bytes]) -> str:
    found = chardet.detect(file.read(2**26), max_bytes=2**26, include_encodings=_ENCODINGS)
    # ASCII is UTF-8 too, which also serves for the rest of a long file, and for what is written.
    return "utf-8" if found["encoding"] in (None, "ascii") else str(found["encoding"]).lower()


class _Text:
    def __init__(self, file: IO[bytes], encoding: str, progress: Callable | None) -> None:
        self.file, self.encoding, self._progress = file, encoding, progress

    def lines(self, most: int = MAX_LINE, *, cut: bool = False) -> Iterator[str]:
        """From the start, one pass at a time. A longer line is `cut`, or else refused."""
        size = self.file.seek(0, 2)
        self.file.seek(0)
        try:
            reader = _Borrowed(self.file, self.encoding, newline="")
            for number, line in enumerate(iter(lambda: reader.readline(most), ""), 1):
                if len(line) == most and not cut:
                    raise ValueError(f"line {number} reaches {most:,} characters, the limit")
                if self._progress and number % 4096 == 0:
                    self._progress(self.file.tell() / size)
                yield line
        except (UnicodeError, LookupError) as error:
            raise ValueError(
                f"it is not .npz, .npy or Parquet, and not {self.encoding} text; give `encoding`"
            ) from error

    def for_arrow(self) -> pa.NativeFile:
        """In UTF-8. Arrow would recode in Python on its threads, which `reopened` is to avoid."""
        own = arrow.reopened(self.file)
        if self.encoding.startswith("utf-8"):
            return own
        recoded = pa.BufferOutputStream()
        shutil.copyfileobj(pa.transcoding_input_stream(own, self.encoding, "utf-8"), recoded)
        return pa.BufferReader(recoded.getvalue())

    def writer(self, file: IO[bytes]) -> IO[str]:
        return _Borrowed(file, self.encoding, "backslashreplace", "", write_through=True)


class _Borrowed(io.TextIOWrapper):
    def close(self) -> None:
        """The file under it stays open."""


class JsonTable(Table):
    format, suffixes = "JSON", (".jsonl", ".ndjson", ".json")

    def __init__(self, text: _Text, *, is_array: bool) -> None:
        self._text, self._is_array = text, is_array
        self._unit = "item" if is_array else "line"
        records = self._records()
        first = list(itertools.islice(records, 2))
        if len(first) == 1 and not is_array and _is_a_frame(first[0]):
            raise ValueError(f"it holds a whole table in one object; {_AS_RECORDS}")
        self._is_harness = bool(first) and harness.SCORES in first[0]
        records = itertools.chain(first, records)
        fields = text_fields(harness.rows(self._records) if self._is_harness else records)
        self._keys = list(fields)
        super().__init__(fields, fields.values())

    def _records(self, number: type = str) -> Iterator[dict[str, Any]]:
        """`_at` is the number of the line or the item that is being read."""
        decode = json.JSONDecoder(parse_float=number).decode
        self._at = 1
        try:
            items: Iterable[Any] = self._text.lines(2**30 if self._is_array else MAX_LINE)
            if self._is_array:
                items = decode("".join(filter(_is_content, items)))
            for item in items:
                if self._is_array or _is_content(item):
                    record = item if self._is_array else decode(item)
                    if not isinstance(record, dict):
                        raise TypeError(f"it is a {type(record).__name__}")
                    yield record
                self._at += 1
        except (json.JSONDecodeError, RecursionError, TypeError) as error:
            place = f"{self._unit} {self._at}"
            remedy = f"; {_AS_RECORDS}" if self._at == 1 else ""
            raise ValueError(f"{place} is not a whole JSON object ({error}){remedy}") from None

    def _locate(self, row: int) -> str:
        next(itertools.islice(self._records(), row, None))
        return f"{self._unit} {self._at}"

    def rewrite(self, file: IO[bytes], changes: Changes, added: Added, kept: np.ndarray) -> None:
        # The encoder writes a number's own digits only as text, so a tag marks those to unquote.
        out, tag = self._text.writer(file), uuid.uuid4().hex
        dump = json.JSONEncoder(ensure_ascii=False, default=lambda x: f"{tag}{x.text}{tag}").encode
        # JSON has no infinity; such a logit is probability 0 all the same.
        finite = [x if x.dtype == object else x.clip(-1e38, 1e38) for x in changes.values()]
        records = itertools.compress(self._records(cells.Digits), kept)
        new_cells = {title: column.cells() for title, column in added.items()}
        for row, (record, values) in enumerate(zip(records, _by_row(finite), strict=True)):
            for column, value in zip(changes, values, strict=True):
                field, key = self.paths[column]
                name = self._keys[field]
                if self._is_harness and name == harness.SCORES:
                    record[name] = harness.replaced(record[name], value)
                elif not cells.is_gap(value):
                    record[name] = cells.replaced(record.get(name), key, value)
            record |= {title: next(column) for title, column in new_cells.items()}
            if self._is_array:
                out.write("," if row else "[")
            out.write(dump(record).replace(f'"{tag}', "").replace(f'{tag}"', "") + "\n")
        if self._is_array:
            out.write("]\n")


class DelimitedTable(Table):
    """Arrow parses a regular file. `csv` parses the others, and gives each record's own text."""

    format, suffixes = "CSV", (".csv", ".tsv", ".txt")

    def __init__(self, text: _Text, options: ReadOptions) -> None:
        self._text, self._escape = text, '"'
        self._mark, self._header, self._width, self._skip = _find_layout(text, options)
        titles = self._header or [f"column_{index + 1}" for index in range(self._width)]
        titles = [title.strip() for title in (titles[0].removeprefix("#"), *titles[1:])]
        first = list(itertools.islice(self._rows(), min(200, 2 + 2**17 // self._width)))
        reals = [(f, x) for row in first for f, x in enumerate(row) if cells.number(x) % 1 > 0]
        self.decimal = max(".,", key="".join(x for _, x in reals).count)
        self.has_header = bool(self._header)
        fields = self._parse({field for field, _ in reals}) if reals else []
        records = (dict(enumerate(row)) for row in self._rows())
        super().__init__(titles, fields or text_fields(records).values())

    def _parse(self, floats: set[int]) -> list[Any]:
        """Nothing, unless each line is a whole row: Arrow cannot pad one, or tell a comment."""
        types = {str(f): "float64" if f in floats else "string" for f in range(self._width)}
        reading = arrow_csv.ReadOptions(column_names=list(types), skip_rows=self._skip)
        reading.block_size = 2**24  # in less, columns interleave, and dropping one frees no memory
        converting = arrow_csv.ConvertOptions(column_types=types, decimal_point=self.decimal)
        parsing = arrow_csv.ParseOptions(delimiter=self._mark)
        try:
            source = self._text.for_arrow()
            fields = arrow_csv.read_csv(source, reading, parsing, converting).columns
        except ValueError:
            return []
        texts = (x for field in fields if field.type == "string" for x in field.chunks)
        marked = (x for x in texts if (np.frombuffer(x.buffers()[2], np.uint8) <= ord('"')).any())
        if any(pc.any(pc.match_substring_regex(x, r'^ +"|[\r\n]|\\.*"')).as_py() for x in marked):
            return []
        # Only these rows can be blank, a comment or the header again.
        first = arrow.to_numpy(fields[min(floats)], float, np.nan)
        title = cells.number(self._header[min(floats)] if self._header else "")
        odd = arrow.from_numpy(np.flatnonzero(np.isnan(first) | (first == title)))
        rows = zip(*(field.take(odd).to_pylist() for field in fields if odd), strict=True)
        typed = ([cells.label_text("" if x is None else x) for x in row] for row in rows)
        return fields if all(map(self._is_data, typed)) else []

    def _rows(self) -> Iterator[list[str]]:
        return (row for _, row, _ in self._records() if row)

    def _records(self) -> Iterator[tuple[str, list[str], str | None]]:
        """Each record's text, its cells if it is data, and its quote mark."""
        mark, width = self._mark, self._width
        (lines,) = itertools.tee(self._text.lines(), 1)  # which can be copied, to look ahead
        yield "".join(itertools.islice(lines, self._skip)), [], None
        self._line = self._skip
        for line in lines:
            if '\\"' in line and self._needs_backslashes(line):
                self._escape = "\\"
            may_be_lone = '"' in line and self._escape == '"'
            quote = None if may_be_lone and self._has_lone_quote(line, copy.copy(lines)) else '"'
            reader = _reader(self._standard(itertools.chain([line], copy.copy(lines))), mark, quote)
            try:
                row = next(reader)
                line += "".join(itertools.islice(lines, reader.line_num - 1))
                if reader.line_num > 1:  # a quote that is never closed would swallow rows
                    next(csv.reader(self._standard([line]), reader.dialect, strict=True))
            except csv.Error as error:
                message = f"line {self._line + 1} is not CSV; check its quotes ({error})"
                raise ValueError(message) from error
            self._line += reader.line_num
            if not self._is_data(row):
                yield line, [], quote
            elif "".join(row[width:]).strip():
                raise ValueError(
                    f"line {self._line} has {len(row)} cells, but there are {width} columns; "
                    f"put quotes around cells that hold {mark!r}"
                )
            else:
                yield line, row[:width] + [""] * (width - len(row)), quote

    def _needs_backslashes(self, line: str) -> bool:
        """Whether it begins a record with Spark's quotes, and is no whole one with the usual."""
        mark, line = self._mark, line.rstrip("\r\n")
        usual, escaped = (f'(?:[^"{mark}]*+|"{x}(?:"|$))' for x in _QUOTED.values())
        is_usual = re.fullmatch(f"{usual}(?:[{mark}]{usual}){{{self._width - 1}}}", line)
        is_whole = is_usual and line.count('"') % 2 == 0
        return not is_whole and bool(re.fullmatch(f"{escaped}(?:[{mark}]{escaped})*", line))

    def _standard(self, lines: Iterable[str]) -> Iterable[str]:
        """With the doubled quotes that `csv` expects."""
        if self._escape == '"':
            return lines
        return (re.sub(r'\\(?:(")|(\\))', r"\1\1\2", line) for line in lines)

    def _is_data(self, row: list[str]) -> bool:
        if not "".join(row).strip(" \t\x1a") or row == self._header:
            return False
        is_marked = row[0].startswith(("#", "```")) and not _count_numbers(row[1:])
        return not is_marked or (len(row) == self._width and any(row[1:]) and row[0][1:2] != " ")

    def _has_lone_quote(self, line: str, later: Iterator[str]) -> bool:
        """Whether a cell opens a quote, though this line and the next are rows as they stand."""
        row = line.split(self._mark)
        if len(row) != self._width or not any(x[:1] == '"' and x.count('"') % 2 for x in row):
            return False
        after = next((x for x in later if self._mark in x or '"' in x), line).split(self._mark)
        return len(after) == len(row) and _count_numbers(row) * _count_numbers(after) > 0

    def _locate(self, row: int) -> str:
        next(itertools.islice(self._rows(), row, None))
        return f"line {self._line}"

    def rewrite(self, file: IO[bytes], changes: Changes, added: Added, kept: np.ndarray) -> None:
        out, keep, mark = self._text.writer(file), iter(kept), self._mark
        values = _by_row(list(changes.values()))
        new_cells = [map(_as_text, column.cells()) for column in added.values()]
        for number, (text, row, quote) in enumerate(self._records()):
            if not row:
                head = text.rstrip("\r\n")
                if added and (number == 0 or next(_reader([head], mark), []) == self._header):
                    text = mark.join([head, *added]) + text[len(head) :]
                out.write(text)
            elif next(keep):
                line = text.rstrip("\r\n")
                quoted = f'(?:"{_QUOTED[self._escape]}"?)?' if quote else ""
                typed = re.findall(f"( *+{quoted}[^{mark}]*)[{mark}]", line + mark)
                for column, value in zip(changes, next(values), strict=True):
                    if cells.is_gap(value):
                        continue
                    field, key = self.paths[column]
                    row[field] = self._printed(cells.replaced(row[field], key, value), row[field])
                    typed += [""] * (field + 1 - len(typed))
                    typed[field] = self._in_place_of(typed[field], row[field])
                if added:
                    typed += [""] * (self._width - len(typed))
                    typed[self._width : self._width] = [self._quoted(next(x)) for x in new_cells]
                out.write(mark.join(typed) + text[len(line) :])

    def _quoted(self, cell: str) -> str:
        is_plain = not re.search(f'["\r\n{self._mark}]', cell) and (cell or self._mark != " ")
        return cell if is_plain else self._in_quotes(cell)

    def _in_quotes(self, cell: str) -> str:
        escaped = re.sub(f'["{self._escape * 2}]', lambda x: self._escape + x[0], cell)
        return f'"{escaped}"'

    def _printed(self, value: Any, old: str) -> str:
        if isinstance(value, float):
            return repr(value).replace(".", self.decimal)
        is_json = isinstance(value, list | dict) and '"' in old
        return json.dumps(value, ensure_ascii=False) if is_json else str(value)

    def _in_place_of(self, old: str, cell: str) -> str:
        """With the old cell's spaces and quotes."""
        bare = old.lstrip()
        if bare[:1] == '"' or cell[:1] == '"' or self._mark in cell or "\n" in cell:
            cell = self._in_quotes(cell)
        return old.removesuffix(bare) + cell


def _find_layout(text: _Text, options: ReadOptions) -> tuple[str, list[str], int, int]:
    """The delimiter, the header if any, the number of columns, and the lines before the data."""
    lines, size = [], 0
    for line in text.lines():
        require_limit(max(map(line.count, ",;\t|")), "columns")
        lines.append(line)
        size += max(len(line), 2500 if line.strip(",;\t \r\n") else 25)
        if size > 2**18 and len(lines) > 9:
            break
    mark = _delimiter(lines, ",;\t| ")
    reader = _reader(lines, mark)
    rows = {reader.line_num: row for row in reader if "".join(row).strip()}  # noqa: B035
    if not rows:
        raise ValueError("it has no rows")
    end = _header_end(rows, options)
    header = rows.get(end, [])
    if header[:1] == ["#"] and mark == " ":  # from numpy.savetxt
        header = header[1:]
    return mark, header, len(header or rows[min(rows)]), end


def _delimiter(lines: list[str], marks: str) -> str:
    import clevercsv  # slow to load, and of no use to other formats

    # What lists and quotes hold says nothing of the delimiter.
    bare = re.sub(r'\[[^][]*]|{[^{}]*}|"[^"]*"|\0|```.*', "0", "".join(lines))
    sample = "".join(line[:500] + "\n" for line in bare.splitlines())
    # Spaces part numbers, but not the words of a name.
    marks = marks if any(map(cells.is_numeric, sample.split()[-9:])) else marks.strip(" ")
    return getattr(clevercsv.Detector().detect(sample, list(marks)), "delimiter", "") or ","


def _header_end(rows: dict[int, list[str]], options: ReadOptions) -> int:
    """The row with the most known names, or else the last one before the numbers begin."""
    usual = max(1, statistics.median_high(map(_count_numbers, rows.values())))
    chosen = ",".join([*options.score_columns, *options.label_columns])
    given = set(map(cells.folded, chosen.split(",")))
    known = {0: 0}
    for end, row in rows.items():
        words = list(filter(None, _ends(row)))
        is_data = _count_numbers(row) >= usual
        count = sum(
            cells.folded(x) in given or names.is_known(x)
            for x in words
            if not (is_data and x.lower() in ("true", "y"))
        )
        is_numbered = words[1:] and words[:40] == list(map(str, range(len(words))))[:40]
        if is_numbered and "." in str(rows.get(end + 1)):  # as pandas heads a bare matrix
            count += 1
        if not is_data or count > max(known.values()):
            known[end] = count
        if is_data:
            break
    return max(reversed(known), key=known.__getitem__)


def _reader(lines: Iterable[str], mark: str, quote: str | None = '"') -> Any:
    csv.field_size_limit(MAX_LINE)
    return csv.reader(lines, delimiter=mark, quotechar=quote, skipinitialspace=True)


def _count_numbers(row: list[str]) -> int:
    """Lists and objects of them count too."""
    return sum(cells.is_numeric(x) or bool(cells.keys(cells.parsed(x))) for x in _ends(row))


def _ends(row: list[str]) -> list[str]:
    return row[:40] + row[40:][-40:]


def _is_a_frame(record: dict[str, Any]) -> bool:
    """Whether it is a table by columns, by index, or beside its header, as pandas can write one."""
    keys = {tuple(x) if isinstance(x, dict) else () for x in record.values()}
    has_header = "data" in record and bool(record.keys() & {"columns", "schema"})
    return has_header or (len(record) > 1 and len(keys) == 1 and () not in keys)


def _is_content(line: str) -> bool:
    return bool(line.strip()) and not line.lstrip().startswith(("#", "//", "```"))


def _as_text(cell: str | list[str] | None) -> str:
    """A name that a spreadsheet would run as a formula gets an apostrophe."""
    if isinstance(cell, list):
        return json.dumps(cell, ensure_ascii=False)
    return re.sub(r"^(?=[=+@\t\r-])(?!-\d+$)", "'", cell or "")


def _by_row(arrays: list[np.ndarray]) -> Iterator[tuple[Any, ...]]:
    step = 1 + 2**18 // sum(array[:1].size for array in arrays)
    for start in range(0, len(arrays[0]), step):
        yield from zip(*(array[start : start + step].tolist() for array in arrays), strict=True)
