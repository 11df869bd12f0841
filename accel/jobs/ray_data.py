"""Beyond one machine: Ray Data keeps an engine on each GPU, and runs a batch again if its worker is lost."""

from __future__ import annotations

import dataclasses
import json
import os
import pickle
import time
from collections.abc import Generator, Iterable
from itertools import islice
from typing import Any

from accel.api.params import SamplingParams
from accel.errors import AccelError, RequestError, UnsupportedError
from accel.jobs.output import row_digest
from accel.jobs.requests import make_recipe
from accel.jobs.results import Result, kept_name
from accel.jobs.rows import Row
from accel.jobs.tables import record_row
from accel.jobs.worker import Work, Worker

# The engine runs dry at the end of each batch, so a large one is faster; a lost worker costs its batches.
SMALLEST_BATCH, LARGEST_BATCH = 256, 4096


def generate_dataset(
    dataset: Any,
    model: str | os.PathLike[str],
    sampling_params: SamplingParams | None = None,
    *,
    column: str | None = None,
    template: str | None = None,
    system: str | None = None,
    chat: bool = False,
    truncate: bool = False,
    concurrency: int | None = None,
    batch_size: int = LARGEST_BATCH,
    **options: Any,
) -> Any:
    """A lazy `ray.data.Dataset` of `dataset`'s rows, each with its result or its error. See docs/batch.md.

    `options` are those of `LLM`. `concurrency` is the number of engines, by default as many as there are GPUs for.
    """
    sampling = {}
    if sampling_params is not None:
        sampling = {field.name: getattr(sampling_params, field.name) for field in dataclasses.fields(sampling_params)}
        sampling["seed"] = sampling["seed"] or 0
    name = os.path.abspath(model) if os.path.exists(model) else os.fspath(model)
    work = Work(
        {"model": name, **options},
        sampling,
        make_recipe(column, template, system, chat),
        truncate,
        name,
        int(time.time()),
    )
    return _map(dataset, _ColumnStage, work, _engines(work, concurrency), batch_size)


def run_on_ray(workers: int | None, work: Work, rows: Iterable[Row], count: int) -> Generator[Result, None, None]:
    """The rows go into the object store, which spills to disk; the results stream back to this process."""
    ray = _import_ray()
    import pyarrow

    if ours := not ray.is_initialized():
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
        try:
            ray.init(include_dashboard=False)
        except ConnectionError as error:
            raise RequestError(f"--ray: the cluster cannot be reached: {error}") from None
    try:
        engines = _engines(work, workers)
        size = min(max(count // (8 * engines), SMALLEST_BATCH), LARGEST_BATCH)
        source, blocks = iter(rows), []
        while chunk := list(islice(source, size)):
            blocks.append(ray.put(pyarrow.table({"rows": [pickle.dumps(chunk)]})))
        dataset = ray.data.from_arrow_refs(blocks)
        dataset.context.enable_progress_bars = False
        results = _map(dataset, _LineStage, work, min(engines, len(blocks)), batch_size=1)
        for batch in results.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
            for answer in map(pickle.loads, batch["results"].to_pylist()):
                if isinstance(answer, AccelError):
                    raise answer
                yield from answer
    finally:
        if ours:
            ray.shutdown()


class _LineStage:
    """Each record is a pickled chunk of rows, which no schema would fit, and becomes one of result lines."""

    def __init__(self, work: Work) -> None:
        self._work = work
        self._worker: Worker | None = None

    def __call__(self, batch: Any) -> Any:
        return type(batch).from_pydict({"results": [pickle.dumps(self._answer(x)) for x in batch["rows"].to_pylist()]})

    def _answer(self, chunk: bytes) -> list[Result] | AccelError:
        try:
            self._worker = self._worker or Worker(self._work)
        except AccelError as error:  # Ray would bury it in a traceback
            return error
        return list(self._worker.run(pickle.loads(chunk)))


class _ColumnStage:
    """Adds the fields of a plain row's result as columns, with the same types in every batch."""

    def __init__(self, work: Work) -> None:
        self._worker = Worker(work)

    def __call__(self, batch: Any) -> Any:
        import pyarrow

        rows = [record_row(record) for record in batch.to_pylist()]
        for number, row in enumerate(rows, 1):
            # A dataset's rows have no lasting order, so the seed comes from what a row says.
            row.number, row.identity = number, row_digest(row).decode()
        lines = [json.loads(result.line) for result in sorted(self._worker.run(rows))]
        for line in lines:
            line["error"] = line["error"] and line["error"]["message"].partition(": ")[2]
            line["outputs"] = json.dumps(line["outputs"]) if "outputs" in line else None
            line.setdefault("truncated", False)
        text, integer = pyarrow.string(), pyarrow.int64()
        columns = {"generated_text": text, "finish_reason": text, "prompt_tokens": integer}
        columns |= {"completion_tokens": integer, "outputs": text, "truncated": pyarrow.bool_(), "error": text}
        names = batch.column_names
        batch = batch.rename_columns([kept_name(name, names) if name in columns else name for name in names])
        for name, kind in columns.items():
            batch = batch.append_column(name, pyarrow.array([line.get(name) for line in lines], kind))
        return batch


def _import_ray() -> Any:
    try:
        import ray
        import ray.data
    except ImportError:
        raise UnsupportedError('Ray is not installed: run  pip install ".[ray]"  in the accel checkout') from None
    return ray


def _gpus_each(work: Work) -> int:
    has_gpus = _import_ray().cluster_resources().get("GPU")
    return work.engine.get("tensor_parallel_size", 1) if has_gpus else 0


def _engines(work: Work, wanted: int | None) -> int:
    """Ray would wait for ever for engines that the cluster has no room for."""
    resources, each = _import_ray().cluster_resources(), _gpus_each(work)
    room = int(resources["GPU"] // each if each else resources.get("CPU", 0))
    engines = wanted if wanted is not None else max(room, 1) if each else 1
    if not 1 <= engines <= room:
        raise RequestError(
            f"{engines} engines were asked for, and the cluster has {'GPU' if each else 'CPU'}s for {room}"
        )
    return engines


def _map(dataset: Any, stage: type, work: Work, engines: int, batch_size: int) -> Any:
    gpus = _gpus_each(work)
    return dataset.map_batches(
        stage,
        fn_constructor_args=(work,),
        compute=_import_ray().data.ActorPoolStrategy(size=engines),
        batch_size=batch_size,
        batch_format="pyarrow",
        num_gpus=gpus,
        num_cpus=0 if gpus else 1,
    )
