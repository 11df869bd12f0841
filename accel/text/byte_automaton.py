"""Has outlines-core compile an expression to an automaton over bytes.

That can take time and memory exponential in the expression, in native code that cannot be interrupted. So this file is
also a program that does it under limits, and imports nothing else, in order to start in milliseconds.
"""

import sys
from array import array
from contextlib import suppress

from outlines_core import Index, Vocabulary

END = 256  # the column of the end of the text
REFUSED = 3  # the exit status when standard output holds a reason


def transitions(expression: str, most_states: int) -> bytes:
    """(states, END + 1) int32 next states, or -1. State 0 is the start. Raises `ValueError` with the reason."""
    # Without the anchor, a match of an early alternative would cut off longer matches of later ones. The library also
    # builds the automaton of a search from every offset, which is exponential unless nothing but the first byte can
    # begin a match: hence the NUL, which no set of characters holds.
    index = Index(rf"\x00(?:{expression})\z", Vocabulary(END, {bytes([byte]): [byte] for byte in range(END)}))
    found = index.get_transitions()
    start = found.pop(index.get_initial_state())[0]
    if len(found) > most_states:
        raise ValueError(f"its automaton has {len(found):,} states, and the most is {most_states:,}")
    numbers = {state: number for number, state in enumerate([start, *sorted(found.keys() - {start})])}
    table = array("i", [-1]) * (len(numbers) * (END + 1))
    for state, row in found.items():
        offset = numbers[state] * (END + 1)
        for byte, target in row.items():
            table[offset + byte] = numbers.get(target, -1)
    return table.tobytes()


def _main(most_states: int, seconds: int, memory: int) -> None:
    with suppress(ImportError, ValueError):  # a platform without such limits has the caller's timeout
        import resource

        for kind, limit in ((resource.RLIMIT_CORE, 0), (resource.RLIMIT_CPU, seconds), (resource.RLIMIT_AS, memory)):
            resource.setrlimit(kind, (limit, limit))
    try:
        sys.stdout.buffer.write(transitions(sys.stdin.buffer.read().decode(), most_states))
    except ValueError as error:
        sys.stdout.buffer.write(str(error).encode())
        sys.exit(REFUSED)
    except MemoryError:
        sys.exit(REFUSED)


if __name__ == "__main__":
    _main(*map(int, sys.argv[1:]))
