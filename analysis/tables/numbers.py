"""Numbers as spreadsheets and people write them."""

import re
from collections.abc import Sequence
from decimal import Decimal

from ..errors import InputError

PLAIN = r"-?[0-9]+(\.[0-9]+)?([eE][-+]?[0-9]{1,2})?"
_TRUTH = {"true": "1", "false": "0"}
_NUMBER = re.compile(r"[-+]?((\d[\d.,]*|[.,]\d+)(e[-+]?\d{1,4})?|nan|inf|infinity)%?", re.I | re.A)
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}([.,])\d{3}(\1\d{3})*%?")
_GROUP_SPACE = re.compile(r"(?<=\d)[\s'\u2019](?=\d{3}(\D|$))|\s(?=%)")


def looks_numeric(cell: str) -> bool:
    return bool(re.fullmatch(PLAIN, cell) or _NUMBER.fullmatch(_tidy(cell)))


def is_value(cell: str) -> bool:
    return cell.lower() in _TRUTH or looks_numeric(cell)


def read_numbers(cells: Sequence[tuple[str, str]], delimiter: str) -> tuple[list[float], bool]:
    """The values of (place, text) cells in one notation, and whether they are percentages."""
    tidy = [_TRUTH.get(text.lower()) or _tidy(text) for _, text in cells]
    for (place, text), number in zip(cells, tidy, strict=True):
        if not _NUMBER.fullmatch(number):
            raise InputError(
                f"{place} has the text {text[:60]!r} among the scores. Write a number, NaN for a "
                "run that diverged, or nothing for one that is missing."
            )
    finite = [(place, n) for (place, _), n in zip(cells, tidy, strict=True) if re.search(r"\d", n)]
    percent = any(number.endswith("%") for _, number in finite)
    for place, number in finite:
        if percent and not number.endswith("%"):
            raise InputError(
                f"{place} has {number}, but other scores have a percent sign. Use one form."
            )
    mark = _decimal_mark(finite, delimiter)
    values = []
    for (place, text), number in zip(cells, tidy, strict=True):
        whole, point, fraction = number.rstrip("%").partition(mark)
        grouping = ".,".replace(mark, "")
        if (grouping in whole and not _GROUPED.fullmatch(whole)) or re.search("[.,]", fraction):
            raise InputError(
                f"{place} has {text}, but other scores have {mark!r} as their decimal mark."
            )
        value = Decimal(whole.replace(grouping, "") + ("." if point else "") + fraction)
        values.append(float(value.scaleb(-2) if percent else value))
    return values, percent


def _tidy(cell: str) -> str:
    cell = re.sub(r"[\uff01-\uff5e]", lambda wide: chr(ord(wide[0]) - 0xFEE0), cell)  # full-width
    text = (
        re.sub(r'^="(.*)"$|^\'(.*)$', r"\1\2", cell).replace("\u2212", "-").replace("\u2013", "-")
    )
    text = re.sub(r"^\((\d.*)\)$|^(\d[\d.,]*)-$", r"-\1\2", text)  # an accountant's minus
    return _GROUP_SPACE.sub("", text)


def _decimal_mark(numbers: Sequence[tuple[str, str]], delimiter: str) -> str:
    """1,234 alone could be either; the other cells usually tell."""
    unsure = []
    marks: list[tuple[str, bool]] = []
    for place, number in numbers:
        found = re.findall("[.,]", number)
        if found and not _GROUPED.fullmatch(number):
            marks.append((found[-1], len(set(found)) > 1))
        elif len(found) > 1:
            marks.append((".,".replace(found[0], ""), True))
        elif found:
            unsure.append((place, number, found[0]))
    if marks:
        mark, grouped = marks[0][0], any(grouped for _, grouped in marks)
        unsure = [cell for cell in unsure if cell[2] != mark and not grouped and mark != "."]
    else:
        mark = "," if delimiter == ";" and any(cell[2] == "," for cell in unsure) else "."
        unsure = [cell for cell in unsure if cell[2] != mark]
    for place, number, sign in unsure:
        raise InputError(
            f"{place} has {number}, where {sign!r} may mark decimals or thousands. Save the scores "
            "with a decimal point and no grouping."
        )
    return mark
