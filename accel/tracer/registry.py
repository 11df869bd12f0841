"""The table of operators. An operator is a function named after it, and its signature is its schema.

- Positional parameters are the inputs. `Static` marks one that must be known while tracing, and lets it arrive as the
  attribute that it was in an earlier opset. `None` marks one that is not supported.
- Keyword-only parameters are the attributes, with the specification's defaults. A `Literal` lists the supported values.
- The keywords `node` and `scope` receive the node and the values that its subgraphs capture.
- A tuple is returned for several outputs, a list for one sequence.
- A function raises ValueError, OutOfRange or UnsupportedError with the cause; the interpreter adds the place. Any
  other exception is a fault, which stops the load.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, TypeVar, get_args, get_origin

from accel.errors import PackageError
from accel.package.graph import Dim, Node
from accel.tracer.values import Static

MICROSOFT = "com.microsoft"
_CONTEXT = ("node", "scope")

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Operator:
    function: Callable[..., Any]
    since: int  # the first opset whose meaning `function` has
    numpy: bool  # whether `function` computes in NumPy when its inputs are known
    ranks: Mapping[str, tuple[int, ...]]  # for inputs whose miswiring would otherwise give an obscure error

    @cached_property
    def _parameters(self) -> list[inspect.Parameter]:
        return list(inspect.signature(self.function).parameters.values())

    @cached_property
    def inputs(self) -> list[inspect.Parameter]:
        return [p for p in self._parameters if p.kind is not p.KEYWORD_ONLY]

    @cached_property
    def static(self) -> tuple[int, ...]:
        return tuple(i for i, p in enumerate(self.inputs) if Static in (p.annotation, *get_args(p.annotation)))

    @cached_property
    def attributes(self) -> dict[str, tuple[Any, ...] | None]:
        """Each attribute's supported values, or None for all."""
        keywords = [p for p in self._parameters if p.kind is p.KEYWORD_ONLY and p.name not in _CONTEXT]
        return {
            p.name: get_args(p.annotation) if get_origin(p.annotation) is Literal else None
            for p in (*keywords, *(self.inputs[i] for i in self.static))
        }

    @cached_property
    def context(self) -> tuple[str, ...]:
        return tuple(p.name for p in self._parameters if p.name in _CONTEXT)

    def objections(self, node: Node) -> Iterator[str]:
        """The attributes and inputs of `node` that this function does not implement."""
        for name, value in node.attributes.items():
            if name not in self.attributes:
                yield f"attribute '{name}'"
            elif (choices := self.attributes[name]) is not None and value not in choices:
                yield f"{name}={value!r}"
        if self.inputs and self.inputs[-1].kind is inspect.Parameter.VAR_POSITIONAL:
            return
        for position, name in enumerate(node.inputs):
            if name and position >= len(self.inputs):
                yield f"input {position}"
            elif name and self.inputs[position].annotation is None:
                yield f"input '{self.inputs[position].name}'"

    def check_ranks(self, node: Node, shapes: Mapping[str, tuple[Dim, ...]]) -> None:
        """Refuses an input whose shape, if `shapes` has it, does not suit its role."""
        for name, parameter in zip(node.inputs, self.inputs, strict=False):
            allowed = self.ranks.get(parameter.name)
            if allowed and name in shapes and len(shapes[name]) not in allowed:
                raise PackageError(
                    f"its input {parameter.name} must have rank {' or '.join(map(str, allowed))}, "
                    f"but is wired to '{name}' of shape {list(shapes[name])}"
                )


# (domain, name) -> versions, newest first. Filled once, as accel.tracer.ops is imported.
OPERATORS: dict[tuple[str, str], list[Operator]] = {}


def operator(
    name: str = "",
    *,
    domain: str = "",
    since: int = 1,
    numpy: bool = False,
    ranks: Mapping[str, tuple[int, ...]] | None = None,
) -> Callable[[Function], Function]:
    """Registers a function under its own name, or under `name`."""

    def register(function: Function) -> Function:
        versions = OPERATORS.setdefault((domain, name or function.__name__), [])
        versions.append(Operator(function, since, numpy, ranks or {}))
        versions.sort(key=lambda version: -version.since)
        return function

    return register


def find(node: Node) -> Operator | None:
    """The newest version of the node's operator that is not above its opset."""
    return next((found for found in OPERATORS.get((node.domain, node.op), ()) if found.since <= node.opset), None)


def wants(node: Node, position: int) -> bool:
    """Whether the node names its optional output at `position`."""
    return position < len(node.outputs) and bool(node.outputs[position])
