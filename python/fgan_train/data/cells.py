"""Between the text in a table's cells and typed columns."""

import re
from typing import TYPE_CHECKING, Any, TypeAlias

from .._common.columns import FEW_VALUES, MISSING
from .._common.progress import with_progress

if TYPE_CHECKING:
    import pandas

Cells: TypeAlias = "pandas.Series[Any]"
NO_NUMBER = (*MISSING, "none", "?", "-", "--", ".")
CURRENCY = "[$€£¥]"
SPACES = " '\u2019\u00a0\u202f"
MINUS = "\u2212"
FORMULA = r"[=+\-@\t\r]."
QUOTED_FORMULA = f"^'({FORMULA})"
DATE = r"\d{4}[-/]\d\d[-/]\d\d(?:[T ]\d\d:\d\d(?::\d\d(?:\.\d+)?)?(?:Z|[+-]\d\d:?\d\d)?)?"
# Postcodes keep their zeros, and long codes the digits that a float would lose.
CODE = r"0\d+|\d{16,}"


def _number(mark: str, thousands: str) -> str:
    whole = rf"(?:\d+|[1-9]\d{{0,2}}(?:[{thousands}{SPACES}]\d{{3}})+)"
    digits = rf"(?:{whole}(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][+-]?\d+)?"
    unit = f"[{SPACES}]?(?:%|{CURRENCY})"
    return rf"[+\-{MINUS}]?(?:(?:{CURRENCY} ?-?)?{digits}(?:{unit})?|[iI]nf(?:inity)?)"


WITH_MARK = {".": _number(".", ","), ",": _number(",", ".")}
NUMBER = re.compile("|".join(WITH_MARK.values()))


def typed(cells: "pandas.DataFrame", separator: str) -> "pandas.DataFrame":
    """Numbers, true and false, and ISO dates get their types. The index numbers the rows."""
    import pandas

    columns = [column for _, column in cells.items()]
    found = [_typed(column) for column in with_progress(columns, "reading columns")]
    marks = {place: marks for place, marks in enumerate(found) if isinstance(marks, set)}
    # A column such as 1,234 has the decimal mark that the other columns show.
    shown = {mark for each in marks.values() if len(each) == 1 for mark in each}
    for place, each in with_progress(marks.items(), "reading numbers"):
        present = _present(columns[place])
        mark = each if len(each) == 1 else shown if len(shown) == 1 else _guess(present, separator)
        found[place] = _numbers(present, *mark).reindex(cells.index)
    return pandas.concat(found, axis=1, keys=cells.columns)


def as_safe_text(frame: "pandas.DataFrame") -> "pandas.DataFrame":
    """With an apostrophe before any text that a spreadsheet would run as a formula."""

    def safe(text: Any) -> Any:
        return f"'{text}" if isinstance(text, str) and re.match(FORMULA, text, re.DOTALL) else text

    frame = frame.copy()
    for name in frame.select_dtypes(["string", "category", "object"]):
        frame[name] = frame[name].astype("category").map(safe)
    return frame.rename(columns=safe)


def _present(cells: Cells) -> Cells:
    return cells[~cells.str.lower().isin(NO_NUMBER)]


def _typed(cells: Cells) -> "Cells | set[str]":
    """The column, or for numbers the decimal marks under which they all can be read."""
    import pandas

    present = _present(cells)
    fits = {mark: present.str.fullmatch(pattern) for mark, pattern in WITH_MARK.items()}
    is_number, is_code = fits["."] | fits[","], present.str.fullmatch(CODE).any()
    if is_number.all() and not (is_code and present.str.isdigit().all()):
        if marks := {mark for mark, fit in fits.items() if fit.all()}:
            return marks
        rare = min(fits.values(), key=lambda fit: (~fit).sum())
        raise _stray(present[~rare], "its other numbers have another decimal mark")
    # Among few numbers, a word that repeats is one more category, such as "5 or more".
    words, has_few = present[~is_number], present[is_number].nunique() <= FEW_VALUES
    if not is_code and is_number.mean() > 0.9 and (words.is_unique or not has_few):
        raise _stray(words, "the others are numbers; correct or empty the cell")
    if (lowered := present.str.lower()).isin(["true", "false"]).all():
        return (lowered == "true").astype("boolean").reindex(cells.index)
    if present.str.fullmatch(DATE).all():
        times = pandas.to_datetime(present, format="ISO8601", utc=True, errors="coerce")
        if times.isna().any():
            raise _stray(present[times.isna()], "that is no date")
        return times.dt.tz_localize(None).reindex(cells.index)
    return cells.str.replace(QUOTED_FORMULA, r"\1", regex=True).mask(cells == "")


def _guess(present: Cells, separator: str) -> set[str]:
    """Where nothing in the file tells 1,234 from 1.234, as far as its separator does."""
    for mark, is_usual in ((".", separator != ";"), (",", separator == ";")):
        if (marked := present[present.str.contains(mark, regex=False)]).empty:
            continue
        if not is_usual:
            raise _stray(marked, f"its {mark!r} may mark decimals or thousands; save plain numbers")
        return {mark}
    return {"."}


def _numbers(present: Cells, mark: str) -> Cells:
    plain, divisor = present, None
    if present.str.contains(r"[^\d.eE+\-]" if mark == "." else r"[^\d\-]").any():
        thousands = "," if mark == "." else "."
        plain = plain.str.replace(f"[{thousands}{SPACES}%]|{CURRENCY}", "", regex=True)
        plain = plain.str.replace(mark, ".").str.replace(MINUS, "-")
        divisor = present.str.endswith("%")
    numbers = plain.astype("float64[pyarrow]").astype("float64")
    if divisor is not None and divisor.any():
        return numbers.mask(divisor, numbers / 100)
    is_whole = len(plain) > 0 and plain.str.fullmatch(r"[+-]?\d{1,15}").all()
    return numbers.astype("Int64") if is_whole else numbers


def _stray(cells: Cells, why: str) -> ValueError:
    return ValueError(
        f"row {cells.index[0]} has {cells.iloc[0]!r} in column {cells.name!r}, but {why}"
    )
