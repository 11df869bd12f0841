"""A schema's automaton over bytes, which is cheap to ask about a text and to walk at random."""

import json

import numpy as np

from accel import StructuredOutputsParams
from accel.text.building import Builder
from accel.text.structured import expression


def automaton_of(schema, exact=None, **options):
    return Builder(expression(StructuredOutputsParams(json=schema, **options))).automaton(exact)


def allows(automaton, text):
    state = automaton.walk(text.encode())
    return state >= 0 and bool(automaton.accepts[state])


def allows_value(automaton, value):
    return allows(automaton, json.dumps(value, ensure_ascii=False, separators=(",", ":")))


def walks(automaton, count=50, seed=0):
    """Texts that it accepts. Each next state is as likely as another, so that the rare ones are met."""
    random, edges, texts = np.random.default_rng(seed), {}, []
    for _ in range(count):
        state, text = 0, bytearray()
        while len(text) < 3000:
            if state not in edges:
                row = automaton.table[state]
                edges[state] = [(target, np.flatnonzero(row == target)) for target in np.unique(row[row >= 0])]
            if automaton.accepts[state] and (not edges[state] or random.random() < 0.15):
                texts.append(text.decode())
                break
            state, labels = edges[state][random.integers(len(edges[state]))]
            text.append(labels[random.integers(len(labels))])
    assert len(texts) > count / 2
    return texts
