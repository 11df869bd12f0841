"""`allowed_token_ids` and `bad_words` as automata over tokens, and the automaton of two constraints together."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np

from accel.errors import RequestError
from accel.text.constraint import MAX_CLASSES, MAX_TABLE_ENTRIES, Constraint
from accel.text.tokenizer import Tokenizer, check_text

Phrase = tuple[int, ...]


def allowing(token_ids: Iterable[int], vocab_size: int) -> Constraint:
    token_class = np.zeros(vocab_size, np.uint8)
    token_class[list(token_ids)] = 1
    return Constraint(token_class, np.array([[-1, 0]], np.int32))


def phrases_of(words: Iterable[str], tokenizer: Tokenizer, vocab_size: int) -> set[Phrase]:
    """The tokens of each word, as it is written at the start of a text and after a space."""
    phrases = set()
    for word in words:
        check_text(word, "each of bad_words")
        bare = word.lstrip(" ") or word
        spellings = [tuple(tokenizer.encode(text, add_special_tokens=False)) for text in (bare, f" {bare}")]
        if not all(spellings):
            raise RequestError(f"bad_words has {word!r:.60}, for which the tokenizer gives no tokens")
        phrases |= {ids for ids in spellings if max(ids) < vocab_size}  # the model cannot write any other
    return phrases


def banning(phrases: set[Phrase], vocab_size: int) -> Constraint:
    """Forbids the last token of a phrase after its others. A state is the longest beginning that the output ends in."""
    alone = {phrase[0] for phrase in phrases if len(phrase) == 1}
    longer = sorted(phrase for phrase in phrases if alone.isdisjoint(phrase))
    tokens = sorted({token for phrase in longer for token in phrase})
    beginnings = sorted({phrase[:count] for phrase in longer for count in range(len(phrase))} | {()}, key=len)
    check_size("bad_words", len(beginnings), len(tokens) + 2)
    token_class = np.zeros(vocab_size, np.uint16)
    token_class[list(alone)] = 1
    token_class[tokens] = range(2, len(tokens) + 2)

    numbers = {beginning: state for state, beginning in enumerate(beginnings)}
    moves: list[dict[int, int]] = [{} for _ in beginnings]
    for phrase, target in [*list(numbers.items())[1:], *((phrase, -1) for phrase in longer)]:
        moves[numbers[phrase[:-1]]][int(token_class[phrase[-1]])] = target
    table = np.zeros((len(beginnings), len(tokens) + 2), np.int32)
    table[0, 1] = -1
    for state, beginning in enumerate(beginnings):
        endings = (beginning[start:] for start in range(1, len(beginning) + 1))
        table[state] = table[next((numbers[ending] for ending in endings if ending in numbers), 0)]
        for column, target in moves[state].items():
            if table[state, column] >= 0:  # else it ends a shorter phrase
                table[state, column] = target
    return Constraint(token_class, table)


def both(first: Constraint, second: Constraint, eos_ids: Sequence[int], what: str) -> Constraint:
    """What both allow, less whatever leads to no further token, or to none of `eos_ids` if there are any."""
    token_class, first_class, second_class = class_pairs(first.token_class, second.token_class)
    width = len(second.next_state)
    pairs, numbers, rows = [0], {-1: -1, 0: 0}, []
    for pair in pairs:
        check_size(what, len(pairs), len(first_class))
        one = first.next_state[pair // width, first_class].astype(np.int64)
        other = second.next_state[pair % width, second_class]
        targets, columns = np.unique(np.where((one < 0) | (other < 0), -1, one * width + other), return_inverse=True)
        for target in targets.tolist():
            if target not in numbers:
                numbers[target] = len(pairs)
                pairs.append(target)
        rows.append(np.array([numbers[target] for target in targets.tolist()], np.int32)[columns])
    table = np.stack(rows)

    is_kept = _can_end(table, token_class[list(eos_ids)]) if eos_ids else _can_go_on(table)
    if not is_kept[0]:
        raise RequestError(f"{what} leave nothing that the model can write")
    renumbered = np.append(np.where(is_kept, np.cumsum(is_kept) - 1, -1), -1).astype(np.int32)
    return Constraint(token_class, renumbered[table[is_kept]])


def class_pairs(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The classes of tokens that act alike under two classifications: each token's, and each one's two old classes."""
    width = int(second.max()) + 1
    pairs, token_class = np.unique(first.astype(np.int64) * width + second, return_inverse=True)
    return token_class.astype(np.min_scalar_type(len(pairs) - 1)), pairs // width, pairs % width


def check_size(what: str, states: int, classes: int) -> None:
    if states * classes > MAX_TABLE_ENTRIES or classes > MAX_CLASSES:
        raise RequestError(
            f"{what} cannot be compiled: the table has {states:,} or more states x {classes:,} classes of tokens, "
            f"and the most is {MAX_TABLE_ENTRIES:,} entries"
        )


def _can_end(table: np.ndarray, eos_classes: np.ndarray) -> np.ndarray:
    sources: list[list[int]] = [[] for _ in table]
    for state, row in enumerate(table):
        for target in np.unique(row[row >= 0]).tolist():
            sources[target].append(state)
    found = table[:, eos_classes].max(1) >= 0
    pending = np.flatnonzero(found).tolist()
    while pending:
        new = [state for state in sources[pending.pop()] if not found[state]]
        found[new] = True
        pending += new
    return found


def _can_go_on(table: np.ndarray) -> np.ndarray:
    before, found = None, np.ones(len(table), bool)
    while before is None or (found != before).any():
        before, found = found, np.append(found, False)[table].any(1)
    return found
