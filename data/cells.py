"""What a table's cells mean: numbers and dates as they are written around the world, categories, or nothing."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from lockstep.core.errors import UserError
from lockstep.data.sheet import Sheet
from lockstep.data.splitting import text_hashes

FEW = 20  # a column with up to this many values may be one of categories
FIRST_YEAR = 1930  # a year of two digits is from then to 2029, as in a spreadsheet
_MISSING = ("", "na", "n/a", "#n/a", "<na>", "nan", "null", "?")
_NO_NUMBER = (*_MISSING, "none", "-", "\N{EN DASH}", "\N{EM DASH}", ".")  # among words, these may be categories
_MINUS = "\N{MINUS SIGN}"
_SPACERS = " '\N{RIGHT SINGLE QUOTATION MARK}\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}"
_THOUSANDS = {".": f"[,{_SPACERS}]", ",": f"[.{_SPACERS}]"}  # for each decimal mark
_NUMBER = {
    mark: rf"[-+{_MINUS}]?(([0-9]+|[1-9][0-9]{{0,2}}({thousands}[0-9]{{3}})+)([{mark}][0-9]*)?|[{mark}][0-9]+)"
    r"([eE][-+]?[0-9]+)?"
    for mark, thousands in _THOUSANDS.items()
}
# Amounts, percentages and dates too: taken for categories, they would train, and badly.
_SIGNS = f"[-+{_MINUS}()$€£¥%{_SPACERS}]*"
_AMOUNT = f"{_SIGNS}[.,]?[0-9][0-9.,{_SPACERS}]*([eE][-+]?[0-9]+)?{_SIGNS}( [A-Za-z]{{1,3}})?"
_QUANTITY = f"{_AMOUNT}|[0-9]+[-/][0-9]+[-/][0-9]+([ T].*)?"
_DAY_AND_MONTH = "^([0-9]{1,2})[-/.]([0-9]{1,2})[-/.]"  # in either order
_MONTH = "(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[A-Za-z]*[.]?"
_BEFORE_YEAR = f"[0-9]{{1,2}}[-/.][0-9]{{1,2}}[-/.]|[0-9]{{1,2}}[- ]{_MONTH},?[- ]|{_MONTH} [0-9]{{1,2}},? "
_DATE = f"([0-9]{{4}}[-/.][0-9]{{1,2}}[-/.][0-9]{{1,2}}|({_BEFORE_YEAR})([0-9]{{2}}){{1,2}})([ T,].*)?"
_SHORT_YEAR = re.compile(f"^({_BEFORE_YEAR})([0-9]{{2}})(?![0-9])")
_WITH_UNIT = r"^[-+]?[0-9][0-9.,]* ?([^0-9\s.,][^0-9]{0,11})$"
_MOST_UNITS = 3  # more endings are those of codes, such as the seats 12A to 12F
_ID_NAME = re.compile(r"((^|[\W_])(?i:id)|[a-z]I[dD]|^[A-Z]ID)$|^(?i:id)[\W_]")
_PERSON = re.compile(r"(?i)(patient|subject|participant|person|user|customer|speaker)[\W_]?(no|nr|number|name|id)?")

ColumnKind = Literal["number", "date", "code", "text"]


def kind(cells: pd.Series, dates: bool = True) -> ColumnKind:
    """Classify a column by most of its filled cells. Codes are a few recurring values such as 0, 1, 2 and 3+."""
    filled = _filled(cells).drop_null()
    if dates and 2 * _unlike(filled, _DATE).true_count < len(filled):
        return "date"
    if 2 * _unlike(filled, _QUANTITY).true_count > len(filled):
        return "text"
    is_few = len(filled.unique()) <= min(FEW, len(filled) // 2)
    return "code" if is_few and all(_unlike(filled, each).true_count > 1 for each in _NUMBER.values()) else "number"


def has_units(cells: pd.Series) -> bool:
    """Whether a column of text is mostly amounts, such as 70kg or 12 months, and of too many values for categories."""
    if cells.nunique() <= FEW:
        return False
    units = pd.Series(cells.unique()).str.extract(_WITH_UNIT)[0]
    return 2 * units.count() > len(units) and units.str.lower().nunique() <= _MOST_UNITS


def gives_label_away(cells: pd.Series, name: str, labels: np.ndarray) -> bool:
    """Whether a column seems to name those whom several rows are about, and such rows have much the same label."""
    is_named = _ID_NAME.search(name) or _PERSON.fullmatch(name)
    if not is_named and not cells.iloc[:1000].str.fullmatch(r"[A-Za-z]+[-_ ]?[0-9]+|[0-9a-f-]{16,}|").all():
        return False
    filled = np.array(blanked(cells) != "", bool)
    groups, distinct = cells[filled].factorize()
    repeats = len(groups) - len(distinct)
    if len(distinct) <= FEW or repeats < FEW:
        return False

    def spread(groups: np.ndarray) -> float:
        """The sum of the labels' squared distances from their group's mean. Classes count as one-hot."""
        rows = pd.Series(labels[filled]).groupby(groups)
        if labels.dtype.kind == "f":
            return float((rows.var(ddof=0) * rows.size()).sum())
        return float(len(groups) - ((rows.value_counts() ** 2).groupby(level=0).sum() / rows.size()).sum())

    explained = max(0.25, 3 / repeats**0.5) if is_named else 0.9  # a code may be a postcode, which explains much
    return spread(groups) / repeats < (1 - explained) * spread(np.zeros_like(groups)) / (len(groups) - 1)


def is_id(cells: pd.Series, name: str, kind: ColumnKind) -> bool:
    """Whether a column names its rows: text that seldom recurs, row numbers, or distinct numbers called an id."""
    if kind == "text":
        return cells.nunique() > max(FEW, len(cells) // 2)
    is_named = _ID_NAME.search(name)
    if kind != "number" or len(cells) <= FEW or not (is_named or _key(cells.iloc[0]) in ("0", "1")):
        return False
    whole = cells.str.replace("[.,]00?$", "", regex=True)
    if is_named:
        return whole.is_unique and not whole.str.contains("[.,]").any()
    return bool((whole == (np.arange(len(whole)) + int(whole.iloc[0])).astype(str)).all())


def missing(cells: pd.Series) -> np.ndarray:
    return np.array(_filled(cells).is_null() if kind(cells) == "number" else blanked(cells) == "", bool)


def date_order(sheet: Sheet, name: str, otherwise: str) -> str:
    """Return day_first or month_first if a cell shows it, and else `otherwise`. A doubtful `auto` is refused."""
    first, second = sheet.cells[name].str.extract(_DAY_AND_MONTH).fillna("0").to_numpy(int).T
    if (first > 12).any() and (second > 12).any():
        rarer = min(first > 12, second > 12, key=np.sum)
        raise sheet.fault(name, rarer, "has its day and month the other way round from other rows. Correct it.")
    if (first > 12).any() or (second > 12).any():
        return "day_first" if (first > 12).any() else "month_first"
    if otherwise == "auto" and (first != second).any():
        fix = "Write dates as 2024-12-31, or train with data.dates=day_first or data.dates=month_first."
        raise sheet.fault(name, first != second, f"may have the day or the month first. {fix}")
    return otherwise


def _with_centuries(sheet: Sheet, name: str, dates: pd.Series, first_year: int) -> pd.Series:
    def in_full(year: Any) -> Any:
        return (year - first_year) % 100 + first_year

    years = in_full(dates.str.extract(_SHORT_YEAR)[1].astype(float))
    if years.max() - years.min() >= 90:
        problem = f"may be in {years.max() - 100:.0f} or in {years.max():.0f}. Write the years with four digits."
        raise sheet.fault(name, years == years.max(), problem)
    return dates.str.replace(_SHORT_YEAR, lambda date: f"{date[1]}{in_full(int(date[2]))}", regex=True)


def _days(sheet: Sheet, name: str, otherwise: str, first_year: int | None, advice: str) -> np.ndarray:
    """Parse a column of dates into days since the start of 1970, in UTC."""
    month_first = r"\2/\1/" if date_order(sheet, name, otherwise) == "day_first" else r"\1/\2/"
    filled = _filled(sheet.cells[name])
    text = pc.if_else(_unlike(filled, _DATE), None, pc.replace_substring_regex(filled, _DAY_AND_MONTH, month_first))
    dates = text.to_pandas().astype(object)
    dates = _with_centuries(sheet, name, dates, first_year) if first_year else dates
    times = pd.to_datetime(dates, format="mixed", utc=True, errors="coerce").dt.tz_localize(None)
    if (wrong := times.isna() & np.array(filled.is_valid())).any():
        raise sheet.fault(name, wrong, f"is not a date like the rest of its column. {advice}")
    return (times.to_numpy("datetime64[ms]") - np.datetime64("1970-01-01")) / np.timedelta64(1, "D")


def numbers(
    sheet: Sheet, names: Iterable[str], dates: Mapping[str, str], first_year: int | None, advice: str
) -> dict[str, np.ndarray]:
    """Columns as float64, with NaN where a value is missing. One such as 1,234 follows the file's other numbers.

    `dates` has further columns, each with the order of day and month to take if its cells do not show it.
    """
    filled = {name: _filled(sheet.cells[name]) for name in names}
    possible = {name: _decimal_marks(sheet, name, cells, advice) for name, cells in filled.items()}
    shown = {marks for marks in possible.values() if len(marks) == 1}
    unmarked = "[^.,]*" if shown or sheet.separator == ";" else "[^,]*"  # elsewhere a point is a decimal point
    columns = {name: _days(sheet, name, order, first_year, advice) for name, order in dates.items()}
    for name, cells in filled.items():
        marks = possible[name]
        if len(marks) > 1 and len(shown) == 1:
            (marks,) = shown
        elif len(marks) > 1 and (doubtful := _unlike(cells, unmarked)).true_count:
            problem = "may have a decimal mark or a thousands separator. Write no separator, or add a fourth decimal."
            raise sheet.fault(name, doubtful, problem)
        plain = pc.replace_substring_regex(cells, f"^[+]|{_THOUSANDS[marks[0]]}", "")
        plain = pc.replace_substring(pc.replace_substring(plain, ",", "."), _MINUS, "-")
        columns[name] = np.array(plain.cast(pa.float64()))
        if (huge := abs(columns[name]) > 1e100).any():
            raise sheet.fault(name, huge, "is too large to compute with. Correct it, or leave the cell empty.")
    return columns


def _decimal_marks(sheet: Sheet, name: str, cells: pa.Array, advice: str) -> str:
    """Find the decimal marks, of "." and ",", with which every cell of a column is a number."""
    wrong = {mark: _unlike(cells, pattern) for mark, pattern in _NUMBER.items()}
    if marks := "".join(mark for mark in wrong if not wrong[mark].true_count):
        return marks
    fewest = min(wrong.values(), key=lambda marked: marked.true_count)
    raise sheet.fault(name, fewest, f"is not a plain number like the rest of a numeric column. {advice}")


def _filled(cells: pd.Series) -> pa.Array:
    """Convert cells to Arrow, with null for a missing number. pandas would add milliseconds to every column."""
    text = pa.table({"cells": cells})[0].combine_chunks()
    return pc.if_else(pc.is_in(pc.ascii_lower(text), pa.array(_NO_NUMBER)), None, text)


def _unlike(cells: pa.Array, pattern: str) -> pa.BooleanArray:
    return pc.invert(pc.match_substring_regex(cells, f"^({pattern})$")).fill_null(False)


def categories(cells: pd.Series, name: str, limit: int) -> list[str]:
    """The distinct values, in order, with "" for a missing one."""
    distinct = cells.unique()
    if len(distinct) > limit:
        raise UserError(
            f"Column {name!r} has {len(distinct):,} different values, and the limit on categories is {limit:,}. "
            "If they are names or free text, add the column to data.ignore."
        )
    return sorted({_key(value): value for value in sorted(distinct)}.values(), key=_order)


def codes(cells: pd.Series, known: Sequence[str]) -> np.ndarray:
    """Each cell's position among the `known` categories, or -1."""
    positions = {_key(value): position for position, value in enumerate(known)}
    which, distinct = cells.factorize()
    return np.array([positions.get(_key(value), -1) for value in distinct], dtype=np.int64)[which]


def respelled(cells: pd.Series, known: Sequence[str]) -> pd.Series:
    """Write each cell that is not among the `known` values as the one from which it differs only in letter case.

    In codes of one or two letters, such as the genotypes Aa and aa, the case has a meaning.
    """
    if all(len(value) <= 2 or value.lower() in _MISSING for value in known):
        return cells
    usual = {value.casefold(): value for value in known}
    exact = set(known)
    which, distinct = cells.factorize()
    spellings = [value if value in exact else usual.get(value.casefold(), value) for value in distinct]
    return pd.Series(pd.array(spellings, dtype=cells.dtype).take(which), cells.index)


def usual_spellings(cells: pd.Series) -> list[str]:
    """The commonest way in which each value is written."""
    counts = cells.value_counts().sort_index().sort_values(kind="stable")
    return list({value.casefold(): value for value in counts.index}.values())


def hashes(cells: pd.Series) -> np.ndarray:
    which, distinct = blanked(cells).factorize()
    return text_hashes(map(_key, distinct))[which]


def blanked(cells: pd.Series) -> pd.Series:
    """Replace every way of writing a missing category by the empty string."""
    return cells.mask(cells.str.lower().isin(_MISSING), "")


def _key(value: str) -> str:
    """Normalise a category, since programs rewrite 1 as 1.0, and True as TRUE."""
    return value.lower() if value.lower() in ("true", "false") else re.sub(r"^(-?[0-9]+)[.,]00?$", r"\1", value)


def _order(value: str) -> tuple[float, str]:
    key = _key(value)
    return float(key) if re.fullmatch("-?[0-9]+", key) else np.inf, key
