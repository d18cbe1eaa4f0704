"""What the text in a table's cells means: numbers as they are written around the world, categories, or nothing."""

import re
from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from lockstep.core.errors import UserError
from lockstep.data.sheet import Sheet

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


def is_numeric(cells: pd.Series) -> bool:
    """Whether most of the cells that are filled in look like quantities."""
    filled = _filled(cells).drop_null()
    return 2 * _unlike(filled, _QUANTITY).true_count <= len(filled)


def numbers(sheet: Sheet, names: Iterable[str], advice: str) -> dict[str, np.ndarray]:
    """Columns as float64, with NaN where a value is missing. One such as 1,234 follows the file's other numbers."""
    filled = {name: _filled(sheet.cells[name]) for name in names}
    possible = {name: _decimal_marks(sheet, name, cells, advice) for name, cells in filled.items()}
    shown = {marks for marks in possible.values() if len(marks) == 1}
    unmarked = "[^.,]*" if shown or sheet.separator == ";" else "[^,]*"  # elsewhere a point is a decimal point
    columns = {}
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
    """Those with which every cell of a column is a number."""
    wrong = {mark: _unlike(cells, pattern) for mark, pattern in _NUMBER.items()}
    if marks := "".join(mark for mark in wrong if not wrong[mark].true_count):
        return marks
    fewest = min(wrong.values(), key=lambda marked: marked.true_count)
    raise sheet.fault(name, fewest, f"is not a plain number like the rest of a numeric column. {advice}")


def _filled(cells: pd.Series) -> pa.Array:
    """With null for a missing number. Arrow is called directly, since pandas adds milliseconds to every column."""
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


def blanked(cells: pd.Series) -> pd.Series:
    """With every way of writing a missing category made empty."""
    return cells.mask(cells.str.lower().isin(_MISSING), "")


def _key(value: str) -> str:
    """Programs rewrite 1 as 1.0, and True as TRUE."""
    return value.lower() if value.lower() in ("true", "false") else re.sub(r"^(-?[0-9]+)[.,]00?$", r"\1", value)


def _order(value: str) -> tuple[float, str]:
    key = _key(value)
    return float(key) if re.fullmatch("-?[0-9]+", key) else np.inf, key
