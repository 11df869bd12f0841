"""Handles on sequences in an `LLM`'s pool, for programs that drive a model step by step."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property, wraps
from numbers import Integral
from pathlib import Path
from typing import Any, Self, TypeVar, cast

import jax.numpy as jnp
import numpy as np

from accel.api.requests import token_array
from accel.api.runtime import Runtime
from accel.engine.planned import saved
from accel.engine.planned.histories import History
from accel.engine.planned.sequences import Sequences
from accel.engine.planned.transfer import Dense
from accel.errors import RequestError, naming
from accel.options import check_number
from accel.package.identity import model_fingerprint

Method = TypeVar("Method", bound=Callable[..., Any])


def _in_turn(method: Method) -> Method:
    """Has a method of `Sequence` wait until no other thread is using the engine."""

    @wraps(method)
    def taking_turns(self: Sequence, *arguments: Any, **options: Any) -> Any:
        with self._store.engine.turn:
            return method(self, *arguments, **options)

    return cast(Method, taking_turns)


class Sequence:
    """Made by `LLM.sequence`. It keeps its pages from other requests until it is closed.

    `content` is text, a token id, ids, a (tokens, hidden) array of embeddings, or a list that mixes those.
    """

    def __init__(self, store: _Store) -> None:
        self._store = store
        self.activations: dict[str, np.ndarray] = {}  # of the tokens that the latest call appended

    @_in_turn
    def __len__(self) -> int:
        return len(self._history.tokens)

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return "<closed Sequence>" if self.closed else f"<Sequence of {len(self)} tokens>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: Any) -> None:
        self.close()

    @property
    def closed(self) -> bool:
        return self._store.engine.turn.is_closed or self not in self._store

    @property
    @_in_turn
    def token_ids(self) -> list[int]:
        """-1 where an embedding stands."""
        return self._history.tokens.clip(-1).tolist()

    @property
    @_in_turn
    def logits(self) -> np.ndarray:
        """(vocabulary,) float32, for the token that would come next."""
        return self._store.run({self: self._history}, [0], None)[0]

    @_in_turn
    def append(self, content: Any, *, activations: str | Iterable[str] = ()) -> np.ndarray:
        """Runs the model on `content`, and returns `logits`. `activations` names values of the graph to keep."""
        history = self._store.extended(self._history, content)
        return self._store.run({self: history}, [len(history.tokens) - len(self)], activations)[0]

    @_in_turn
    def rewrite(self, content: Any) -> np.ndarray:
        """Makes `content` the whole sequence, and returns `logits`. What it already begins with is not run again."""
        old = self._history
        new = self._store.extended(History.empty(old.memory), content)
        kept = old.cut(old.shared_length(new), self._store.sizes)
        rest = new.tokens[len(kept.tokens) :]
        skipped = len(kept.embeddings)
        history = kept.extended(np.where(rest < 0, rest + skipped, rest), new.embeddings[skipped:])
        return self._store.run({self: history}, [len(rest)], ())[0]

    @_in_turn
    def fork(self) -> Sequence:
        """A second sequence on the same pages. Whichever writes to a shared page first gets a copy of that page."""
        fork = Sequence(self._store)
        self._store[fork] = self._history
        return fork

    @_in_turn
    def rewind(self, count: int) -> None:
        """Takes back the last `count` tokens."""
        check_number("the count of tokens to rewind", count, 0, len(self), integer=True)
        self._store[self] = self._history.cut(len(self) - int(count), self._store.sizes)
        self.activations = {}
        self._store.pin_pages()

    @_in_turn
    def kv(self) -> dict[str, np.ndarray]:
        """The graph's cache inputs, each (kv_heads, positions, head size). A sliding layer has its last window only.

        A recurrent layer has its state, without the batch axis.
        """
        cells = saved.by_cell(self._store.model, self._dense())
        return {port.input: cells[port.cell] for port in self._store.runtime.decoder.carried if port.cell in cells}

    @_in_turn
    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a file that `LLM.sequence(load=path)` opens on the same model."""
        dense = self._dense()
        saved.save(Path(path), self._store.model, self._store.fingerprint, self._history, dense)

    def close(self) -> None:
        """Gives up its pages. Closing again does nothing."""
        if not self.closed:
            with self._store.engine.turn:
                self._store.close(self)

    @property
    def _history(self) -> History:
        if self.closed:
            raise RequestError("the sequence is closed")
        return self._store[self]

    def _dense(self) -> Dense:
        if self.closed:
            raise RequestError("the sequence is closed")
        return self._store.read(self)


def open_sequence(runtime: Runtime, content: Any, load: str | os.PathLike[str] | None, memory: Any) -> Sequence:
    """A new sequence: empty or as saved in the file `load`, then with `content` appended."""
    store = _store(runtime)
    sequence = Sequence(store)
    if memory is not None and load is not None:
        raise RequestError("a saved sequence has its own memory, so give load or memory")
    if load is None:
        store[sequence] = History.empty(runtime.prompts.memory(memory))
        content = [] if content is None and memory is not None else content  # which gives it the start token
    else:
        history, dense = saved.load(Path(load), store.model, store.fingerprint)
        store.check_length(len(history.tokens), f"{load} has")
        store.write(sequence, history, dense)
    try:
        if content is not None:
            sequence.append(content)
    except BaseException:
        sequence.close()
        raise
    return sequence


def advance_rows(runtime: Runtime, rows: Any, activations: str | Iterable[str]) -> np.ndarray:
    """Checks the rows of `accel.advance`, and runs them."""
    store = _store(runtime)
    histories: dict[Sequence, History] = {}
    counts = []
    if not isinstance(rows, Iterable):
        raise RequestError(f"rows must be (sequence, content) pairs or a dict of them, not {rows!r:.60}")
    for index, row in enumerate(list(rows.items() if isinstance(rows, Mapping) else rows)):
        with naming(f"row {index}"):
            if not (isinstance(row, tuple | list) and len(row) == 2 and isinstance(row[0], Sequence)):
                raise RequestError(f"a row is a (sequence, content) pair, not {row!r:.60}")
            sequence, content = row
            if sequence._store is not store:
                raise RequestError("the sequence belongs to another LLM")
            if sequence in histories:
                raise RequestError("the sequence is also in an earlier row")
            histories[sequence] = store.extended(sequence._history, content)
            _check_not_empty(histories[sequence])
            counts.append(len(histories[sequence].tokens) - len(sequence))
    return store.run(histories, counts, activations)


def drop_store(runtime: Runtime, purpose: str) -> None:
    """Has the next sequence begin a new store. Raises while any is open."""
    if isinstance(runtime.sequences, _Store) and runtime.sequences.is_in_use:
        raise RequestError(f"{purpose} would leave the open sequences with a stale cache; close them first")
    runtime.sequences = None


def _store(runtime: Runtime) -> _Store:
    if not isinstance(runtime.sequences, _Store):
        runtime.sequences = _Store(runtime)
    return runtime.sequences


def _check_not_empty(history: History) -> None:
    if not len(history.tokens):
        raise RequestError("an empty sequence has no logits; append at least one token")


class _Store(Sequences):
    """Checks what a caller gives. The engine's part trusts it."""

    def __init__(self, runtime: Runtime) -> None:
        super().__init__(runtime.runner, runtime.maker.shares_prefixes)
        self.runtime = runtime

    @cached_property
    def fingerprint(self) -> str:
        return model_fingerprint(self.runtime.package, self.model.edits)

    @property
    def is_in_use(self) -> bool:
        return bool(self._histories)

    def run(self, rows: dict[Sequence, History], counts: list[int], activations: Any) -> np.ndarray:
        """Returns each row's logits. `counts` are its new tokens; with `activations` None, it keeps those it has."""
        is_list = isinstance(activations, Iterable) and not isinstance(activations, str)
        names = list(activations) if is_list else [] if activations is None else [activations]
        if not all(isinstance(name, str) for name in names):
            raise RequestError(f"activations must be names of the graph's values, not {activations!r:.60}")
        due, starts = {}, []
        for (sequence, history), count in zip(rows.items(), counts, strict=True):
            _check_not_empty(history)
            if history.logits is None:
                due[sequence] = history
                starts.append(len(history.tokens) - (count if names and count else 1))
        results = dict(zip(due, self.advance(due, starts, tuple(sorted(set(names)))) if due else (), strict=True))
        for sequence, count in zip(rows, counts, strict=True) if activations is not None else ():
            sequence.activations = {
                name: value.reshape(count, *(size for size in value.shape[1:] if size != 1))
                for name, value in (results[sequence] if count else {}).items()
            }
        return np.array([self[sequence].logits for sequence in rows], np.float32).reshape(-1, self.model.vocab_size)

    def extended(self, history: History, content: Any) -> History:
        is_mixed = isinstance(content, list | tuple) and not all(isinstance(part, Integral) for part in content)
        tokens, embeddings = [history.tokens[:0]], list[np.ndarray]()
        for index, part in enumerate(content if is_mixed else [content]):
            if isinstance(part, str):
                at_start = not (history.memory or len(history.tokens) or any(map(len, tokens)))
                part = self.runtime.maker.need_tokenizer("text").encode(part, at_start) if part else []
            what = f"part {index} of the content" if is_mixed else "the content"
            if hasattr(part, "dtype") and np.size(part) and jnp.issubdtype(np.asarray(part).dtype, jnp.floating):
                vectors = self._embeddings(part, what)
                tokens.append(-1 - len(embeddings) - np.arange(len(vectors), dtype=np.int32))
                embeddings.extend(vectors)
            else:
                is_one = isinstance(part, Integral) or getattr(part, "ndim", None) == 0
                tokens.append(token_array([part] if is_one else part, self.model.vocab_size, what))
        if history.memory and not len(history.tokens):
            tokens.insert(0, np.array(self.runtime.prompts.missing_start(np.concatenate(tokens)), np.int32))
        self.check_length(len(history.tokens) + sum(map(len, tokens)), "the sequence would have")
        return history.extended(np.concatenate(tokens), embeddings)

    def _embeddings(self, part: Any, what: str) -> np.ndarray:
        width = self.model.embedding_size()
        vectors = np.array(part, np.float32, ndmin=2)  # a copy: it may be needed again after the caller has changed it
        if vectors.shape[1:] != (width,):
            raise RequestError(f"{what} has shape {np.shape(part)}, and embeddings are (tokens, {width}) floats")
        if not np.isfinite(vectors).all():
            raise RequestError(f"{what} has an embedding that is not finite")
        return vectors

    def check_length(self, length: int, subject: str) -> None:
        if length > self.model.max_len:
            raise RequestError(
                f"{subject} {length} tokens, but max_model_len is {self.model.max_len} ({self.model.max_len_reason})"
            )
        if length > self.sizes.width:
            raise RequestError(f"{subject} {length} tokens, but the pool holds {self.sizes.width}; raise num_pages")
