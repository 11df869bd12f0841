"""Partial evaluation of a graph: what is known folds in NumPy, and the rest is traced by JAX."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import jax
import numpy as np

from accel.errors import AccelError, PackageError, RequestError, UnsupportedError
from accel.package.graph import Graph, Node
from accel.tracer.errors import node_error
from accel.tracer.registry import Operator, find
from accel.tracer.values import Value, at_hand, describe, fits_32_bits, known, narrow

# Operators for which an operand that saturates at 32 bits is a wrong operand rather than a far bound.
ARITHMETIC = {"Add", "Sub", "Mul", "Div", "Mod", "Pow", "Sum", "MatMul", "CumSum", "ReduceSum", "ReduceProd"}
ARITHMETIC |= {"BitShift", "BitwiseAnd", "BitwiseOr", "BitwiseXor"}


class DynamicShapeError(UnsupportedError):
    """A value that decides a shape is known only at run time. `value` is its name in the graph."""

    def __init__(self, message: str, value: str = "") -> None:
        super().__init__(message)
        self.value = value


def static_inputs(node: Node) -> tuple[int, ...]:
    """Positions of the inputs of `node` that must be known while tracing."""
    operator = find(node)
    positions = operator.static if operator else ()
    return tuple(position for position in positions if position < len(node.inputs) and node.inputs[position])


def apply(node: Node, inputs: Sequence[Value], scope: Mapping[str, Value] | None = None) -> list[Value]:
    """The outputs of one node, in NumPy if all that it reads is. `scope` holds what its subgraphs capture."""
    operator = find(node)
    if operator is None:
        raise UnsupportedError(f"{node}: the operator is not supported")
    if objections := list(operator.objections(node)):
        raise UnsupportedError(f"{node}: not supported: {', '.join(objections)}")
    inputs = [list(x) if isinstance(x, tuple) else at_hand(x) for x in inputs]
    for position in operator.static:
        if position < len(inputs) and not known(inputs[position]):
            name, role = node.inputs[position], operator.inputs[position].name
            raise DynamicShapeError(
                f"{node}: its input {role} ('{name}') decides a shape, but is known only at run time", name
            )
    try:
        if operator.ranks:
            operator.check_ranks(node, {name: x.shape for name, x in zip(node.inputs, inputs, strict=False) if name})
        with np.errstate(all="ignore"):  # infinities and wrapped integers are results like any other
            outputs = _call(operator, node, list(inputs), scope or {})
    except AccelError as error:
        error.args = (f"{node}: {error}",)
        raise
    except (ValueError, TypeError, LookupError, ArithmeticError, AttributeError, NotImplementedError) as error:
        given = ", ".join(f"'{name}' {describe(x)}" for name, x in zip(node.inputs, inputs, strict=False) if name)
        raise node_error(error, str(node), given or "none") from error
    if any(node.outputs[len(outputs) :]):
        raise UnsupportedError(f"{node}: only its first {len(outputs)} outputs are supported")
    return [*outputs, *[None] * len(node.outputs)][: len(node.outputs)]


def evaluate(graph: Graph, values: Mapping[str, Value]) -> dict[str, Value]:
    """The outputs of `graph`. `values` holds its inputs, and may override initializers."""
    if missing := [port.name for port in graph.inputs if port.name not in values]:
        raise RequestError(f"{graph.source or 'graph'}: no value for the inputs {missing}")
    try:
        return dict(zip((port.name for port in graph.outputs), run(graph, values), strict=True))
    except AccelError as error:
        if graph.source:
            error.args = (f"{graph.source}: {error}",)
        raise


def run(graph: Graph, values: Mapping[str, Value]) -> list[Value]:
    """The outputs of a graph or subgraph, in order."""
    scope = {**graph.initializers, **values}
    last_reader = {name: node for node in graph.nodes for name in node.reads}
    results = [port.name for port in graph.outputs]
    kept = set(results)
    for node in graph.nodes:
        if missing := [name for name in node.reads if name not in scope]:
            raise PackageError(f"{node}: nothing before it computes '{missing[0]}'")
        outputs = apply(node, [scope[name] if name else None for name in node.inputs], scope)
        scope.update(zip(node.outputs, outputs, strict=True))
        for name in node.reads:  # outside `jit` these are real buffers, so free them early
            if last_reader[name] is node and name not in kept:
                del scope[name]
    if missing := [name for name in results if name not in scope]:
        raise PackageError(f"nothing computes the output '{missing[0]}'")
    return [at_hand(scope[name]) for name in results]


def _call(operator: Operator, node: Node, inputs: list[Value], scope: Mapping[str, Value]) -> tuple[Value, ...]:
    while inputs and inputs[-1] is None and not node.inputs[len(inputs) - 1]:
        inputs.pop()
    keywords: dict[str, Any] = dict(node.attributes)
    if "node" in operator.context:
        keywords["node"] = node
    captured: dict[str, Value] = {}
    if "scope" in operator.context:
        captured = keywords["scope"] = {name: at_hand(scope[name]) for name in node.reads if name in scope}

    def call(arguments: list[Value]) -> tuple[Value, ...]:
        result = operator.function(*arguments, **keywords)
        return result if isinstance(result, tuple) else (result,)

    if known(*inputs, *captured.values()):
        with nullcontext() if operator.numpy else _on_host():
            return tuple(map(_to_numpy, call(inputs)))
    if node.op in ARITHMETIC and jax.dtypes.canonicalize_dtype(np.int64) != np.int64:
        for name, x in zip(node.inputs, inputs, strict=False):
            if isinstance(x, np.ndarray) and not fits_32_bits(x):
                raise UnsupportedError(f"'{name}' does not fit 32 bits; run the graph inside jax.enable_x64(True)")
    if "scope" not in operator.context:
        inputs = [x if position in operator.static else narrow(x) for position, x in enumerate(inputs)]
    with jax.named_scope(node.name or node.op):
        return tuple(np.asarray(x) if isinstance(x, np.generic) else x for x in call(inputs))


def _to_numpy(value: Value) -> Value:
    if isinstance(value, list):
        return [_to_numpy(item) for item in value]
    return value if value is None or isinstance(value, jax.core.Tracer) else np.asarray(value)


@contextmanager
def _on_host() -> Iterator[None]:
    """JAX computes at once, exactly, and on the CPU unless the caller's settings leave that platform out."""
    platforms = jax.config.jax_platforms  # type: ignore[attr-defined]
    device = "cpu" if not platforms or "cpu" in platforms else None
    # Not ensure_compile_time_eval: under `vmap`, JAX 0.12 hands some of its results back as tracers.
    with jax.core.eval_context(), jax.enable_x64(True), jax.default_device(device):
        yield
