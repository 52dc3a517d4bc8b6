"""Finding the named numbers in printed text: in dicts, in tables and in phrases."""

import re
from collections.abc import Iterator, Sequence
from decimal import Decimal

from .choosing import (
    COUNTERS,
    FILLERS,
    NUMBER,
    SPLITS,
    NamedNumber,
    last_digit,
    words_of,
)

_WRAPPER = r"(?:(?:tensor|array|(?:np|numpy)\.\w+|Decimal)\(\[?)?"
_QUOTED = r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'"""
_IN_A_DICT = re.compile(
    rf"(?P<key>{_QUOTED})\s*:\s*(?:{_WRAPPER}(?P<quote>['\"]?)(?P<value>{NUMBER.pattern}|null|None)"
    rf"%?(?P=quote)(?=\s*(?:[,}})]|\]\)|$))|(?P<opens>\[?\s*(?={{|$)))?|(?P<brace>[{{}}])",
    re.I,
)
_IN_A_PHRASE = re.compile(
    r"(?<!\.py:)(?<!\.cc:)(?<!\.cpp:)"  # the line that wrote a log's entry
    r"(?<![\w@./])(?<!\w-)(?<!\d:)(?:(?P<right>\d+) ?/ ?(?P<out_of>[1-9]\d*)|"
    rf"(?P<value>\d{{1,3}}(?:,\d{{3}})+(?:\.\d+)?|{NUMBER.pattern}))"
    r"(?![.,:/-]?\d|[_@]|[kMB]\b|%\|)(?P<percent> ?%)?",
    re.I,
)
_BEFORE_A_VALUE = re.compile(rf"\s*(?P<sign>[:=│|]|-+>|\bis\b|\bwas\b)?\s*{_WRAPPER}$")
_BETWEEN_PHRASES = re.compile(r"[,;:=|│\[\](){}\t\"']|\s-+\s|\.\s")
_PREPOSITIONS = {"of", "on", "at", "in", "for", "after", "over", "with", "to", "from", "so"}
_GROUP = re.compile(
    r"\b(fold|class|category|label|rank|split|task|client|shard|dataset)[ =:#]{1,2}(\d+)\b(?!\.\d)",
    re.I,
)
_IN_BRACKETS = re.compile(
    r" *[(\[] *(?:(?:avg|average|mean|running|total|overall)\.?[ :=]*)?"
    r"(?P<value>-?\d*\.\d+(?:e[-+]?\d+)?|\d+(?= ?%)) ?%? *[)\]]",
    re.I,
)
_CELL_BORDER = re.compile(r"[|│┃║]")
_PLAIN_COLUMN = re.compile(r"(value|score|result|dataloader \d+)s?", re.I)


def named_numbers(lines: Sequence[str]) -> Iterator[NamedNumber]:
    keys: list[str] = []
    """Those of the dicts that are open."""
    columns: list[str] = []
    words: list[str] = []
    """Of the last line that had nothing else, which may head a table with single spaces."""
    opened, nested = 0, ""
    for number, line in enumerate(lines):
        if keys and not re.match(r"\s|[\"'}\]{]|$", line):
            keys = []
        rest, end = list[str](), 0
        for token in _IN_A_DICT.finditer(line) if keys or "{" in line else ():
            if token["brace"] == "{":
                opened = opened if keys else number
                keys, nested = [*keys, nested if keys else ""], ""
            elif token["brace"]:
                keys = keys[:-1]
            elif keys and token["value"]:
                name = ".".join(filter(None, [*keys, token["key"][1:-1]]))
                # Strict JSON has null for NaN.
                text = "nan" if token["value"] in ("null", "None") else token["value"]
                yield NamedNumber(name, Decimal(text), opened, line.strip(), is_key=True)
                rest, end = [*rest, line[end : token.start()]], token.end()
            elif token["opens"] is not None:
                nested = token["key"][1:-1]
        cells, spaced = _cells(line), line.split()
        if len(spaced) == len(words) > 1 and all(map(NUMBER.fullmatch, spaced)):
            columns, cells = words, spaced
        elif all(word[0].isalpha() and not NUMBER.fullmatch(word) for word in spaced):
            words = spaced
        numeric = [bool(NUMBER.fullmatch(cell.rstrip("% "))) for cell in cells]
        if len(cells) == len(columns) > 1 and _is_row(cells, numeric):
            yield from _in_a_row(columns, cells, numeric, number, line)
        elif len(cells) > 1 and not any(numeric) and _is_header(cells):
            columns = cells
        else:
            yield from _in_phrases(",".join([*rest, line[end:]]), number, line.strip())


def _cells(line: str) -> list[str]:
    if _CELL_BORDER.search(line):
        return [cell.strip() for cell in _CELL_BORDER.split(line.strip().strip("|│┃║"))]
    return re.split(r"\s{2,}|\t" if " " in line.strip() or "\t" in line else ",", line.strip())


def _is_header(cells: Sequence[str]) -> bool:
    named = [cell for cell in cells if cell]
    plain = all(re.fullmatch(r"[^\W\d][^:=]*", cell) for cell in named)
    return bool(named) and plain and not any(re.search(r" \d+[./]\d", cell) for cell in named)


def _is_row(cells: Sequence[str], numeric: Sequence[bool]) -> bool:
    return any(numeric) and not any(re.search(r"[:=]\s|=| \d+\.\d", f"{c} ") for c in cells)


def _in_a_row(
    columns: Sequence[str], cells: Sequence[str], numeric: Sequence[bool], record: int, line: str
) -> Iterator[NamedNumber]:
    labels = [cell for cell in cells if re.match(r"[^\W\d]", cell) and not NUMBER.fullmatch(cell)]
    for column, cell, is_number in zip(columns, cells, numeric, strict=True):
        if is_number:
            name = " ".join(
                [*labels, *([] if _PLAIN_COLUMN.fullmatch(column) and labels else [column])]
            )
            about = next((w for w in words_of(" ".join(labels))[::-1] if w not in SPLITS), None)
            yield NamedNumber(name, Decimal(cell.rstrip("% ")), record, line.strip(), about=about)


def _as_words(remark: re.Match[str]) -> str:
    """A remark is part of the name, unless it gives a unit or a threshold."""
    return "" if re.search(r"\d\.|%", remark[1]) else f" {remark[1]}"


def _in_phrases(text: str, record: int, line: str) -> Iterator[NamedNumber]:
    # "accuracy (test): 0.9", and "top 5 accuracy: 0.9"
    text = re.sub(r"\(([A-Za-z%][\w %/.-]*)\)(?=\s*[:=])", _as_words, text)
    text = re.sub(r"\b(top) (\d+)\b(?!\.)", r"\1\2", text, flags=re.I)
    before, end, subject, name = "", 0, "", ""
    for match in _IN_A_PHRASE.finditer(text):
        before, end = before + text[end : match.start()], match.end()
        link = _BEFORE_A_VALUE.search(before[-40:])
        assert link
        *earlier, phrase = _BETWEEN_PHRASES.split(before[: len(before) - len(link[0])])
        tokens, sign = re.findall(r"[^\W\d][\w@./-]*", phrase), link["sign"]
        whole = (match["value"] or "").isdecimal() and not match["percent"]
        if whole and not sign and tokens and tokens[-1].lower() in _PREPOSITIONS | FILLERS:
            continue  # "accuracy on the 10000 test images: 0.9"
        if whole and not sign and _PREPOSITIONS & {token.lower() for token in tokens}:
            if tokens[-1].lower() in COUNTERS:  # "accuracy at epoch 3: 0.9"
                before = before[: before.rindex(tokens[-1])]
            continue
        before = ""
        tokens = tokens or (
            [name] if name and sign and ">" in sign and not earlier else []
        )  # 10 -> 24
        if not tokens or (whole and not sign):
            continue
        words = words_of(" ".join(tokens))
        if words and set(words) <= SPLITS:  # "accuracy: train 0.9, test 0.8"
            tokens += [subject := next((e.strip() for e in earlier[::-1] if e.strip()), subject)]
        elif SPLITS.isdisjoint(words):  # "Test set: loss 0.3, accuracy 0.9"
            plain = re.sub(r"\S*\w[._/]\D\S*", "", text[: match.start()])  # not train.py, val_loss
            tokens = [word for word in words_of(plain) if word in SPLITS][-1:] + tokens
        first = next((i for i, t in enumerate(tokens) if t.lower() in _PREPOSITIONS), 0)
        about = next(iter(words_of(" ".join(tokens[:first]))[::-1]), None) if sign else None
        groups = ["".join(group) for group in _GROUP.findall(text, 0, match.start())]
        name = " ".join(dict.fromkeys([*groups, *tokens])).strip(" .-")
        if match["out_of"]:
            right, out_of = int(match["right"]), int(match["out_of"])
            number = NamedNumber(name, Decimal(right / out_of), record, line, False, about, out_of)
        else:
            value = Decimal(match["value"].replace(",", ""))
            number = NamedNumber(name, value, record, line, about=about)
        yield number
        if (second := _IN_BRACKETS.match(text, end)) and number.value.is_finite():
            if not _agree(number.value, other := Decimal(second["value"])):
                yield NamedNumber(name, other, record, line, about=about)


def _agree(one: Decimal, other: Decimal) -> bool:
    """To their printed precision. Either may be a percentage."""
    return any(
        abs(a * one - b * other) < max(a * last_digit(one), b * last_digit(other)) * 0.999
        for a, b in ((1, 1), (100, 1), (1, 100))
    )
