"""Runs an encoder over many items, in as few device calls and compiled programs as its path allows."""

from __future__ import annotations

import hashlib
import logging
from collections import OrderedDict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, NamedTuple, cast
from weakref import WeakValueDictionary

import jax
import jax.numpy as jnp
import numpy as np

from accel.cache import keys
from accel.engine.compile import compiler_options, jit
from accel.engine.saved_loop import prepare_loop
from accel.model import Model
from accel.model.encoder import Call, EncoderModel, Form, Inputs, ports
from accel.model.program import Program
from accel.model.weights import Weight
from accel.package.graph import Node

log = logging.getLogger(__name__)

KEPT_FORMS = 32
CHECKED_TOKENS = 5


class Encoded(NamedTuple):
    """The results of one device call, which may still be running."""

    indices: list[int]  # of its items, among those that were given
    starts: np.ndarray  # the first row of each
    lengths: np.ndarray  # and its number of rows
    outputs: dict[str, jax.Array]  # (rows, width), padded. With no token axis, row i is that of `indices[i]`


@dataclass
class _Loaded:
    program: Program
    weights: dict[str, jax.Array]
    compiled: dict[int, Any] = field(default_factory=dict)  # for each size of call


class EncoderRunner:
    """The programs that an encoder has used most recently, over one copy of its weights on the device."""

    def __init__(self, model: EncoderModel) -> None:
        self.model = model
        self._forms: OrderedDict[Form | None, _Loaded] = OrderedDict()
        self._arrays: WeakValueDictionary[Hashable, jax.Array] = WeakValueDictionary()  # by their recipes
        self._names = {id(tensor): name for name, tensor in model.graph.initializers.items()}
        with jax.enable_x64(False):
            for form in model.programs:
                self._load(form)

    def run(self, items: Sequence[Inputs]) -> Iterator[Encoded]:
        """Encodes every item once, in any order. Each is an unpadded batch of one, under the graph's input names.

        A text may leave out its mask (all ones), its token types (zeros) and its positions (0, 1, ...).
        """
        return self._run(self.model.calls(items, lambda: self._may_pad))

    def _run(self, calls: Iterator[Call]) -> Iterator[Encoded]:
        for call in calls:
            with jax.enable_x64(False):
                loaded = self._load(call.form)
                if call.size not in loaded.compiled:
                    loaded.compiled[call.size] = self._compile(loaded, call)
                outputs = loaded.compiled[call.size](loaded.weights, call.arrays)
            yield Encoded(call.indices, *self.model.locate(call, outputs), outputs)

    @cached_property
    def _may_pad(self) -> bool:
        """Whether a text gives the same with padding as without. A convolution, for one, reads through the mask."""
        model = self.model
        ids = np.arange(min(CHECKED_TOKENS, model.max_len or CHECKED_TOKENS))[None] + ports.ORDINARY_ID
        text = ports.text_inputs(model.graph, ids)
        (padded,), (alone,) = (self._run(model.calls([text], partial(bool, x), packs=False)) for x in (True, False))
        for name, axis in model.outputs.items():
            expected, found = (_first_item(encoded, name, axis) for encoded in (alone, padded))
            tolerance = float(jnp.finfo(model.dtype).eps) ** 0.5 * np.abs(expected).max()
            if found.shape != expected.shape or np.abs(found - expected).max() > tolerance:
                log.warning("%s is compiled for each length, since padding changes '%s'", model.graph.source, name)
                return False
        return True

    def _load(self, form: Form | None) -> _Loaded:
        if form not in self._forms:
            program = self.model.program(form)
            self._forms[form] = _Loaded(program, {name: self._array(x) for name, x in program.weights.items()})
            if len(self._forms) > KEPT_FORMS:
                self._forms.popitem(last=False)
        self._forms.move_to_end(form)
        return self._forms[form]

    def _array(self, weight: Weight) -> jax.Array:
        recipe = _recipe(weight, self._names)
        if (array := self._arrays.get(recipe)) is None:
            array = self._arrays[recipe] = jax.device_put(weight.load()).block_until_ready()
        return array

    def _compile(self, loaded: _Loaded, call: Call) -> Any:
        model = self.model
        key = model.key and keys.key_of("encoder program", model.key, call.form, call.size)

        def lower(name: str = "encoder") -> Any:
            return lower_call(model, loaded.program, call, loaded.weights, name)

        return prepare_loop(key, cast(Model, model), lower, False)() or lower().compile()


def lower_call(model: EncoderModel, program: Program, call: Call, weights: Any, name: str = "encoder") -> Any:
    """The call's program, ready to compile. `weights` may be shapes."""

    def encode(weights: Any, arrays: Any) -> dict[str, jax.Array]:
        return model.forward(program, call.size, weights, arrays)

    encode.__name__ = name
    return jit(encode, compiler_options(cast(Model, model))).lower(weights, call.arrays)


def _first_item(encoded: Encoded, name: str, token_axis: int | None) -> np.ndarray:
    return np.asarray(encoded.outputs[name], np.float32)[: 1 if token_axis is None else encoded.lengths[0]]


def _recipe(value: Any, names: Mapping[int, str]) -> Hashable:
    """Equal for weights that are made alike. `names` has the graph's tensors, by identity."""
    if id(value) in names:
        return names[id(value)]
    if isinstance(value, Weight):
        return value.shape, value.dtype, value.step, _recipe(value.arguments, names)
    if isinstance(value, np.ndarray):
        return value.shape, value.dtype, hashlib.sha256(value.tobytes()).digest()
    if isinstance(value, Node):
        return value.kind, value.outputs
    if isinstance(value, tuple | list):
        return tuple(_recipe(part, names) for part in value)
    return value
