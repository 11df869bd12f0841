"""`accel inspect` names the path that is then taken."""

import pytest

from accel import LLM, AccelError, Workflow
from accel.api import loading
from accel.api.inspection import inspect_package
from accel.options import EngineOptions
from tests.conftest import SHARED
from tests.tiny_models import tiny_model
from tests.workflow.test_served import edited, shift_positions

PACKAGES = [
    path.parent for kind in ("conformance", "exports") for path in sorted(SHARED.glob(f"{kind}/*/expected.json"))
]


def inspected(folder, **options):
    return inspect_package(loading.open_model(folder), EngineOptions(**options))


def path_of_llm(folder):
    try:
        return LLM(folder).runtime.engine.model.path
    except AccelError:
        return "literal"


@pytest.mark.slow
@pytest.mark.parametrize("folder", PACKAGES, ids=lambda folder: folder.name)
def test_every_shared_package(folder):
    report = inspected(folder)
    assert (report["path"], report["workflow_path"]) == (path_of_llm(folder), Workflow(folder).path)


def test_a_loop_that_only_workflow_runs_as_written(shared, tmp_path):
    folder = edited(tmp_path, shift_positions)
    report = inspected(folder)
    assert (report["path"], report["loop"]) == (path_of_llm(folder), "built-in") == ("served", "built-in")
    assert (report["workflow_path"], report["workflow_reason"]) == ("literal", Workflow(folder).reason)


@pytest.mark.parametrize("window", [None, (8, None)])
def test_the_tokens_that_fit(tmp_path, window):
    assert inspected(tiny_model(tmp_path, window=window), num_pages=5, page_size=4)["cache_tokens"] == 20
