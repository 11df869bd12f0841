"""Runs a package's loop as written for a few trips, with made-up logits, to show that cutting its ports is sound."""

from __future__ import annotations

from collections.abc import Mapping, Set
from types import MappingProxyType
from typing import Any

import numpy as np

from accel.package import Decoder
from accel.workflow.served.cut import CutLoop, Stage, emitted_values
from accel.workflow.served.errors import NotServable
from accel.workflow.served.sampler import SAMPLE, likeliest

PROMPT, TRIPS = 3, 3
LONG_PROMPT = 1024
SHAPES = frozenset({"Shape", "Size"})
OPERATORS = MappingProxyType({SAMPLE: likeliest})


def check_loop(cut: CutLoop, decoder: Decoder, inputs: Mapping[str, np.ndarray], prompt: str, logits: Any) -> None:
    """`inputs` ask for more than `TRIPS` tokens. `logits` has the shape and type of one position's."""
    rng, length = np.random.default_rng(0), inputs[prompt].shape[1]

    def made_up(positions: int) -> np.ndarray:
        return rng.normal(size=(1, positions, logits.shape[-1])).astype(logits.dtype)

    prompt_logits = made_up(PROMPT)
    live = [*cut.from_setup, *(cut.initial[cell] for cell in cut.live_cells), *emitted_values(cut.setup.emits)]
    wanted = [*live, *cut.initial.values(), *cut.setup.call.inputs.values()]
    values = cut.setup.run(wanted, {**inputs, cut.setup.logits: prompt_logits}, OPERATORS)
    if cut.setup.original(cut.setup.call.inputs[decoder.tokens]) != prompt:
        raise NotServable("its setup does not give the model the prompt as it is")
    _check_ports(cut.setup, decoder, values, 0, length)

    # The engine keeps one position's logits, and a prompt in a buffer of fixed width.
    padded = np.pad(inputs[prompt], [(0, 0), (0, 2)])
    served = cut.setup.run(live, {**inputs, prompt: padded, cut.setup.logits: prompt_logits[:, -1:]}, OPERATORS)
    if changed := [name for name in live if not np.array_equal(values[name], served[name])]:
        raise NotServable(f"'{changed[0]}' depends on the prompt's width or on logits before its last token")

    cells = {cell: values[name] for cell, name in cut.initial.items()}
    caches = {port.input for port in decoder.carried}
    ports = [name for port, name in cut.body.call.inputs.items() if port not in caches]
    outside = cut.setup.run([name for node in cut.body.nodes for name in node.reads] + ports, values, OPERATORS)
    for trip in range(TRIPS):
        scope = outside | cells | {cut.body.logits: made_up(1)}
        if not np.all(scope[cut.loop.continue_when]):
            raise NotServable(f"its loop stops after {trip} trip(s) with no stop token, so it cannot be probed")
        if iteration := cut.loop.iteration:
            scope[iteration.value] = np.full(
                (1,) * (iteration.contract.rank or 0), trip, iteration.contract.numpy_dtype
            )
        try:
            scope = cut.body.run([*ports, *cut.next.values()], scope, OPERATORS)
        except KeyError as name:
            raise NotServable(f"it reads {name}, which paging does not keep") from None
        _check_ports(cut.body, decoder, scope, length + trip, 1)
        cells = {cell: scope[name] for cell, name in cut.next.items()}


def inputs_behind_ports(cut: CutLoop, decoder: Decoder, stops: Set[str]) -> set[str]:
    """The free values whose contents reach the ports that were cut. A probe vouches for the ports only at those values.

    The walk ends at shapes, and at the `stops` cells, which are constant for as long as a row runs.
    """
    sources = {name: node.reads for node in (*cut.setup.nodes, *cut.body.nodes) for name in node.outputs}
    sources |= {name: () for node in (*cut.setup.nodes, *cut.body.nodes) if node.op in SHAPES for name in node.outputs}
    sources |= {cell: () if cell in stops else (cut.initial[cell], cut.next[cell]) for cell in cut.next}
    sources |= dict.fromkeys([*cut.setup.constants, *cut.body.constants], ())
    kept = {decoder.tokens, *(port.input for port in decoder.carried)}
    pending = [
        name for call in (cut.setup.call, cut.body.call) for port, name in call.inputs.items() if port not in kept
    ]
    seen = set()
    while pending:
        if (name := pending.pop()) not in seen:
            seen.add(name)
            pending += sources.get(name, ())
    return seen - set(sources) - {cut.loop.iteration.value if cut.loop.iteration else ""}


def _check_ports(stage: Stage, decoder: Decoder, values: Mapping[str, Any], past: int, new: int) -> None:
    """The model must be told just what the engine will tell it: a prefix mask, and positions equal to cache indices."""
    expected: dict[str | None, Any] = {
        decoder.positions: np.arange(past, past + new),
        decoder.write_indices: [past],
        decoder.kv_lengths: [past + new],
        **{port: value.reshape(-1) for port, value in decoder.constants.items()},
    }
    caches, states = {port.input: port for port in decoder.caches}, {port.input for port in decoder.states}
    for port, name in stage.call.inputs.items():
        if port in caches:
            counted = decoder.mask or decoder.write_indices
            sound = past or counted or not values[name].shape[caches[port].sequence_axis]
        elif port in states:
            sound = past or not np.any(values[name])
        elif port == decoder.positions and values[name].ndim == 3:
            sound = all(np.array_equal(axis.reshape(-1), expected[port]) for axis in values[name])
        elif not past and port in decoder.constants and values[name].dtype == np.bool_:
            sound = True  # a merged decoder's other branch is the same with no past
        elif port == decoder.tokens:
            sound = values[name].size == new
        elif port == decoder.mask:
            mask = values[name].reshape(-1)
            sound = len(mask) >= past + new and np.array_equal(mask, np.arange(len(mask)) < past + new)
        else:
            sound = np.array_equal(values[name].reshape(-1), expected.get(port, ()))
        if not sound:
            raise NotServable(f"the model's input '{port}' is not that of {new} new token(s) after {past} cached ones")
