"""The ONNX backend node tests, with inputs that are known while tracing and with inputs that are not."""

import jax
import ml_dtypes
import numpy as np
import onnx
import pytest

from accel.package.onnx_file import graph_from_model
from accel.tracer import DynamicShapeError, check_supported, evaluate, needs_64_bits, shape_deciding
from accel.tracer.registry import OPERATORS
from accel.tracer.values import describe, fits_32_bits, is_float, narrow
from tests.conftest import USUAL_GENERATOR
from tests.tracer.models import run_onnxruntime
from tests.tracer.node_cases import DISPUTED, STANDARD, WITH_CASES, as_value, cases_by_operator, reason_to_leave_out
from tests.tracer.operators_page import PAGE, render

pytestmark = pytest.mark.filterwarnings("error")


def prepared(name):
    for case in cases_by_operator()[name]:
        if not reason_to_leave_out(case):
            graph = graph_from_model(case.model, case.name)
            check_supported(graph)
            ((inputs, outputs),) = case.data_sets
            feed = dict(zip((port.name for port in graph.inputs), as_value(list(inputs)), strict=True))
            yield case, graph, *without_undefined_casts(name, feed, as_value(list(outputs)))


def without_undefined_casts(name, feed, expected):
    """ONNX leaves a float outside an integer type undefined, and its cases expect whatever ml_dtypes's version does."""
    if name in ("Cast", "CastLike") and expected[0].dtype.name in ("int2", "uint2", "int4", "uint4"):
        (port, x), limits = next(iter(feed.items())), ml_dtypes.iinfo(expected[0].dtype)
        defined = (limits.min <= x) & (x <= limits.max)
        x, result = (np.where(defined, array, np.zeros_like(array)) for array in (x, expected[0]))
        return feed | {port: x}, [result]
    return feed, expected


def mismatch(case, actual, expected):
    """How a result differs from the expected one at the case's own tolerances, or None."""
    if isinstance(expected, list):
        assert len(actual) == len(expected), case.name
        return next(filter(None, (mismatch(case, *pair) for pair in zip(actual, expected, strict=True))), None)
    if expected is None or actual is None:
        return None if expected is actual else f"{case.name}: {actual} for {expected}"
    actual = np.asarray(actual)
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        return f"{case.name}: {actual.dtype}{actual.shape} for {expected.dtype}{expected.shape}"
    try:
        if is_float(expected.dtype):
            # onnx's runner also gives bfloat16 two units in the last place.
            rtol = max(case.rtol, 2**-6) if expected.dtype.name == "bfloat16" else case.rtol
            with np.errstate(invalid="ignore"):
                np.testing.assert_allclose(actual.astype("f8"), expected.astype("f8"), rtol, case.atol)
        else:
            np.testing.assert_array_equal(actual, expected)
    except AssertionError as error:
        return f"{case.name}: {error}"
    return None


@pytest.mark.parametrize("name", WITH_CASES)
def test_known_inputs_fold_to_numpy(name):
    cases = list(prepared(name))
    if not OPERATORS["", name][0].numpy:  # the same code as below, and slow to run a primitive at a time
        cases = cases[:1]
    assert cases
    faults = []
    for case, graph, feed, expected in cases:
        actual = list(evaluate(graph, feed).values())
        assert all(type(leaf) is np.ndarray for leaf in jax.tree.leaves(actual)), case.name
        faults.append(mismatch(case, actual, expected))
    assert not any(faults), "\n".join(filter(None, faults))


@pytest.mark.parametrize("name", WITH_CASES)
def test_run_time_inputs(name):
    cases, faults = list(prepared(name)), []
    for wide in (False, True):
        with jax.enable_x64(wide):
            faults += run_as_one_program([item for item in cases if is_wide(item[1], item[2]) == wide])
    assert not any(faults), "\n".join(filter(None, faults))


@pytest.mark.parametrize("name", WITH_CASES)
def test_x64_widens_nothing(name):
    for case, graph, feed, expected in prepared(name):
        with jax.enable_x64(True):
            fixed = shape_deciding(graph) | predicates(graph, feed)
            actual = jax.eval_shape(
                lambda given, graph=graph, feed=feed: list(evaluate(graph, feed | given).values()),
                {key: value for key, value in feed.items() if key not in fixed},
            )
        assert list(map(describe, actual)) == list(map(describe, expected)), case.name


@pytest.mark.parametrize("name", DISPUTED)
def test_disputed_cases_agree_with_onnxruntime(name):
    (case,) = (case for cases in cases_by_operator().values() for case in cases if case.name == name)
    ((inputs, (expected,)),) = case.data_sets
    feed = dict(zip((port.name for port in case.model.graph.input), inputs, strict=True))
    (reference,) = run_onnxruntime(case.model, feed).values()
    (actual,) = jax.jit(lambda feed: evaluate(graph_from_model(case.model), feed))(feed).values()
    assert mismatch(case, reference, expected)
    assert mismatch(case, actual, reference) is None


def test_no_operator_with_cases_is_passed_over():
    assert sorted(set(cases_by_operator()) & set(STANDARD)) == WITH_CASES


def is_wide(graph, feed):
    return needs_64_bits(graph) or not all(map(fits_32_bits, jax.tree.leaves(list(feed.values()))))


def run_as_one_program(cases):
    """One compilation for all the cases of an operator is several times faster than one each."""
    fixed = [shape_deciding(graph) | predicates(graph, feed) for _, graph, feed, _ in cases]
    arguments = [{k: v for k, v in item[2].items() if k not in names} for item, names in zip(cases, fixed, strict=True)]

    def program(arguments):
        results = [evaluate(graph, feed | given) for (_, graph, feed, _), given in zip(cases, arguments, strict=True)]
        return [narrow(list(result.values())) for result in results]

    options = {"xla_backend_optimization_level": 0} | USUAL_GENERATOR
    results = jax.jit(program, compiler_options=options)(arguments) if cases else []
    return [mismatch(item[0], actual, narrow(item[3])) for item, actual in zip(cases, results, strict=True)]


def predicates(graph, feed):
    """The inputs of control flow that turn out to decide a shape, as the errors name them."""
    fixed = set()
    while any(node.op in ("If", "Loop") for node in graph.nodes):
        try:
            jax.eval_shape(lambda given: evaluate(graph, feed | given), {k: feed[k] for k in feed.keys() - fixed})
            break
        except DynamicShapeError as error:
            assert error.value in feed.keys() - fixed
            fixed.add(error.value)
    return fixed


def test_the_operators_page_is_current():
    page = PAGE.read_text()
    if f"(onnx {onnx.__version__}," not in page:
        pytest.skip("the page counts the node tests of another release of onnx")
    assert page == render(), "run `python -m tests.tracer.operators_page`"
