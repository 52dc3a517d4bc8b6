"""The outputs that a run's models gave, in a SQLite file for each process."""

import json
import math
import sqlite3
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import astuple, dataclass
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import InputError
from ..tensors.distances import Array
from .predictions import Predictor
from .stored_output import StoredOutput

FORMAT = 1
INCOMPLETE = "incomplete"
SUFFIX = ".sqlite"
WARM_UP, USES, INSIDE = "warm-up calls", "uses", "inside"
RUNTIME, ON_THEIR_INPUTS = "runtime", "on the baseline's inputs"
"""The names of a record's facts."""
_SCHEMA = f"""
PRAGMA user_version = {FORMAT}; PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF;
CREATE TABLE calls (number INTEGER PRIMARY KEY, model, continues, keys, tokens);
CREATE TABLE items (key, call, place, PRIMARY KEY (key, call, place)) WITHOUT ROWID;
CREATE TABLE outputs (call, place, name, form, data, predicted);
CREATE INDEX by_call ON outputs (call, place);
CREATE TABLE facts (name PRIMARY KEY, value);
CREATE TABLE layers (model, key, name, count, sketch);
CREATE TABLE inputs (call, place, name, form, data, predicted);
CREATE TABLE summaries (call, name, data);
"""
_WHOLE_VALUES, _VALUES_A_BATCH_ITEM, _SAMPLED_VALUES = 1 << 24, 1 << 20, 1 << 11
_ITEMS_KEPT, _INPUT_VALUES, _SUMMARY = 32, 1 << 22, 12


@dataclass(frozen=True)
class RecordedCall:
    number: int
    model: str
    continues: bool
    """It is a later step in generating the sequences of the call before."""
    keys: list[int]
    """A hash of each item's inputs."""
    tokens: list[int]
    """A hash of the integers among those, which no rounding changes."""


class RecordWriter:
    """The first 16 million values are kept whole, and then a sample of each item's."""

    def __init__(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self._database = _connect(path, "rwc")
        self._database.executescript(_SCHEMA)
        self._values = 0
        self._inputs_kept: dict[str, tuple[int, int]] = {}
        """Of each model, the items and their values."""

    def add(
        self,
        call: RecordedCall,
        outputs: Sequence[Mapping[str, Array]],
        predictors: Mapping[str, Predictor],
    ) -> None:
        size = sum(array.size for item in outputs for array in item.values())
        fits = self._values + size <= _WHOLE_VALUES

        def rows() -> Iterator[tuple[Any, ...]]:
            for place, item in enumerate(outputs):
                for name, array in item.items():
                    room = self._values + _VALUES_A_BATCH_ITEM <= _WHOLE_VALUES
                    most = size if fits else _VALUES_A_BATCH_ITEM if room else _SAMPLED_VALUES
                    kept = StoredOutput(array.shape, array).at_most(
                        most, predictors.get(name, Predictor())
                    )
                    self._values += kept.values.size
                    yield call.number, place, name, *_packed(kept)

        keys, tokens = (np.array(hashes, np.int64).tobytes() for hashes in (call.keys, call.tokens))
        with self._database as database:
            entry = call.number, call.model, call.continues, keys, tokens
            database.execute("INSERT INTO calls VALUES (?, ?, ?, ?, ?)", entry)
            if not call.continues:
                places = ((key, call.number, place) for place, key in enumerate(call.keys))
                database.executemany("INSERT INTO items VALUES (?, ?, ?)", places)
            database.executemany("INSERT INTO outputs VALUES (?, ?, ?, ?, ?, ?)", rows())

    def add_inputs(
        self, call: RecordedCall, items: Sequence[Mapping[str, Array]], *, anew: bool
    ) -> None:
        """A summary of each item's, and a model's first items whole. `anew` counts from here."""
        count, size = (0, 0) if anew else self._inputs_kept.get(call.model, (0, 0))
        whole = []
        for place, item in enumerate(items):
            if count < _ITEMS_KEPT and size < _INPUT_VALUES:
                count, size = count + 1, size + sum(x.size for x in item.values())
                whole += [
                    (call.number, place, n, *_packed(StoredOutput(x.shape, x)))
                    for n, x in item.items()
                ]
        self._inputs_kept[call.model] = count, size
        summaries = [
            (call.number, name, _summaries([one[name] for one in items]).tobytes())
            for name in items[0]
        ]
        with self._database as database:
            database.executemany("INSERT INTO inputs VALUES (?, ?, ?, ?, ?, ?)", whole)
            database.executemany("INSERT INTO summaries VALUES (?, ?, ?)", summaries)

    def leave_out(self, calls: Sequence[int]) -> None:
        with self._database as database:
            database.executemany("DELETE FROM calls WHERE number = ?", [(n,) for n in calls])

    def note(self, name: str, value: object) -> None:
        with self._database as database:
            database.execute("REPLACE INTO facts VALUES (?, ?)", (name, json.dumps(value)))

    def add_layers(self, model: str, batch: int, sketches: Mapping[str, tuple[int, Array]]) -> None:
        """They replace the model's earlier ones. `batch` is a hash of the items."""
        rows = [(model, batch, name, n, s.tobytes()) for name, (n, s) in sketches.items()]
        with self._database as database:
            database.execute("DELETE FROM layers WHERE model = ?", (model,))
            database.executemany("INSERT INTO layers VALUES (?, ?, ?, ?, ?)", rows)

    def close(self) -> None:
        self._database.close()


class RecordReader:
    def __init__(self, path: Path) -> None:
        self._database = _connect(path, "ro")
        if (found := self._database.execute("PRAGMA user_version").fetchone()[0]) > FORMAT:
            raise InputError(f"{path} has format {found}, and this seedtrial reads up to {FORMAT}.")
        self._items: dict[str, list[tuple[int, int]]] = {}
        self._keys: dict[str, list[int]] = {}
        self.warm_up: int = self.fact(WARM_UP, 0)
        """How many of the first calls only warmed up or calibrated. They are passed over."""

    def calls(self) -> Iterator[RecordedCall]:
        query = "SELECT * FROM calls WHERE number >= ? ORDER BY number"
        return map(_call, self._database.execute(query, (self.warm_up,)))

    def next_call(self, after: int, model: str) -> RecordedCall | None:
        query = "SELECT * FROM calls WHERE number > ? AND model = ? ORDER BY number LIMIT 1"
        found = self._database.execute(query, (max(after, self.warm_up - 1), model))
        return next(map(_call, found), None)

    def find(self, key: int, model: str) -> tuple[int, int] | None:
        """The model's first call that had this item, and its place there."""
        query = (
            "SELECT call, place FROM items JOIN calls ON call = number "
            "WHERE key = ? AND call >= ? AND model = ? LIMIT 1"
        )
        return next(self._database.execute(query, (key, self.warm_up, model)), None)

    def outputs(self, call: int, place: int) -> dict[str, StoredOutput]:
        query = "SELECT name, form, data, predicted FROM outputs WHERE call = ? AND place = ?"
        return {name: _kept(*rest) for name, *rest in self._database.execute(query, (call, place))}

    def keys(self, model: str) -> list[int]:
        """Of its `items`."""
        self.items(model)
        return self._keys[model]

    def items(self, model: str) -> list[tuple[int, int]]:
        """The call and the place of each of the model's, in order."""
        if model not in self._items:
            own = [call for call in self.calls() if call.model == model and not call.continues]
            self._keys[model] = [key for call in own for key in call.keys]
            self._items[model] = [(c.number, place) for c in own for place in range(len(c.keys))]
        return self._items[model]

    def first_inputs(self, model: str) -> list[dict[str, Array]]:
        """Of as many of its first items as were kept whole."""
        query = "SELECT name, form, data, predicted FROM inputs WHERE call = ? AND place = ?"
        each = (self._database.execute(query, item) for item in self.items(model))
        return list(
            takewhile(bool, ({n: _kept(*rest).values for n, *rest in rows} for rows in each))
        )

    def summaries(self, model: str) -> dict[str, Array]:
        """For each input, a row of a few numbers for each item."""
        calls, found = {call for call, _ in self.items(model)}, dict[str, list[bytes]]()
        for call, name, data in self._database.execute("SELECT * FROM summaries ORDER BY rowid"):
            if call in calls:
                found.setdefault(name, []).append(data)
        return {n: np.frombuffer(b"".join(own)).reshape(-1, _SUMMARY) for n, own in found.items()}

    def fact(self, name: str, default: Any) -> Any:
        found = self._database.execute("SELECT value FROM facts WHERE name = ?", (name,))
        return next((json.loads(value) for (value,) in found), default)

    def facts(self, kind: str) -> list[Any]:
        """Those whose names begin so."""
        found = self._database.execute("SELECT value FROM facts WHERE name LIKE ?", (f"{kind} %",))
        return [json.loads(value) for (value,) in found]

    def layers(self) -> Iterator[tuple[tuple[str, int, str, int], Array]]:
        """Each sketch, by its model, its batch, its layer and how many values it stands for."""
        for *about, sketch in self._database.execute("SELECT * FROM layers ORDER BY rowid"):
            yield tuple(about), np.frombuffer(sketch)

    def close(self) -> None:
        self._database.close()


def _connect(path: Path, mode: str) -> sqlite3.Connection:
    """Each file has one writer, and a cluster's shared disk may have no locks."""
    address = f"{path.absolute().as_uri()}?mode={mode}&nolock=1"
    return sqlite3.connect(address, uri=True, check_same_thread=False)


def _call(row: tuple[Any, ...]) -> RecordedCall:
    keys, tokens = (np.frombuffer(packed, np.int64).tolist() for packed in row[3:])
    return RecordedCall(row[0], row[1], bool(row[2]), keys, tokens)


@np.errstate(all="ignore")
def _summaries(items: Sequence[Array]) -> Array:
    """Each item's size, mean and spread, and some of its values."""
    if len({x.shape for x in items}) > 1:
        return np.concatenate([_summaries([x]) for x in items])
    rows = np.stack(items).reshape(len(items), -1) if items[0].size else np.zeros((len(items), 1))
    places = np.arange(1, _SUMMARY - 2) * 1_000_003 % rows.shape[1]
    found = np.column_stack(
        [np.full(len(rows), items[0].size), rows.mean(1), rows.std(1), rows[:, places]]
    )
    return np.asarray(np.nan_to_num(found), float)


def _packed(kept: StoredOutput) -> tuple[str, bytes, bytes | None]:
    form: list[Any] = [kept.shape, kept.values.dtype.str]
    if kept.predictor:
        form += [kept.values.shape, kept.steps, astuple(kept.predictor)]
    if kept.predicted is None:
        return json.dumps(form), kept.values.tobytes(), None
    form.append(kept.predicted.dtype.str)
    return json.dumps(form), kept.values.tobytes(), zlib.compress(kept.predicted.tobytes(), 1)


def _kept(form: str, data: bytes, predicted: bytes | None) -> StoredOutput:
    shape, dtype, *sample = json.loads(form)
    values = np.frombuffer(data, dtype, math.prod(sample[0] if sample else shape))
    if not sample:
        return StoredOutput(tuple(shape), values.reshape(shape))
    classes = np.frombuffer(zlib.decompress(predicted), sample[3]) if predicted else None
    steps = sample[1][0], sample[1][1]
    return StoredOutput(
        tuple(shape), values.reshape(sample[0]), Predictor(*sample[2]), classes, steps
    )


def mark_incomplete(folder: Path) -> None:
    """The models also ran unseen, so the records in this folder may hold no test item at all."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / INCOMPLETE).touch()
