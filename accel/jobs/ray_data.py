"""Beyond one machine: Ray Data keeps an engine on each GPU, and runs a batch again if its worker is lost."""

from __future__ import annotations

import dataclasses
import json
import logging
import os
import pickle
import time
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from accel.api.params import SamplingParams
from accel.errors import AccelError, RequestError, UnsupportedError
from accel.jobs.journal import row_digest
from accel.jobs.recipe import make_recipe
from accel.jobs.requests import ROW_SETTINGS
from accel.jobs.results import Result, output_name
from accel.jobs.rows import Row, take
from accel.jobs.sampling import with_plain_schema
from accel.jobs.work import Work
from accel.jobs.worker import Worker, engine_arguments
from accel.reader import arrow_records, kept_name, plain_name

log = logging.getLogger(__name__)

# The engine runs dry at the end of each batch, so a large one is faster; a lost worker costs its batches.
SMALLEST_BATCH, LARGEST_BATCH = 256, 4096


class _Pool(NamedTuple):
    """How many engines to run, and what each asks Ray for."""

    engines: int
    gpus: int
    cpus: int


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
    data_columns: Sequence[str] = (),
    media_columns: Sequence[str] = (),
    query_column: str | None = None,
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
    engine = engine_arguments(model, options)
    work = Work(
        engine,
        with_plain_schema(sampling),
        make_recipe(column, template, system, chat, data_columns, media_columns, query_column),
        truncate,
        engine["model"],
        int(time.time()),
    )
    return _map(dataset, _ColumnStage, work, _plan_pool(work, concurrency), batch_size)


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
        pool = _plan_pool(work, workers)
        size = min(max(count // (8 * pool.engines), SMALLEST_BATCH), LARGEST_BATCH)
        source, blocks = iter(rows), []
        while chunk := take(source, size):
            blocks.append(ray.put(pyarrow.table({"rows": [pickle.dumps(chunk)]})))
        dataset = ray.data.from_arrow_refs(blocks)
        dataset.context.enable_progress_bars = False
        pool = pool._replace(engines=min(pool.engines, len(blocks)))
        results = _map(dataset, _LineStage, work, pool, batch_size=1)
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
        self._work, self._worker = work, Worker(work)

    def __call__(self, batch: Any) -> Any:
        import pyarrow

        names = batch.column_names
        own = {**self._worker.service.columns, **_asked_columns(self._work, names)}
        outcomes = {result.number: _outcome(result, own) for result in self._worker.run(_dataset_rows(batch))}
        lines = [outcomes[number] for number in sorted(outcomes)]
        types = {int: pyarrow.int64(), float: pyarrow.float64(), bool: pyarrow.bool_()}
        types[list[float]] = pyarrow.list_(pyarrow.float32())
        columns = {name: types.get(kind, pyarrow.string()) for name, kind in {**own, "error": str}.items()}
        batch = batch.rename_columns([kept_name(name, names, columns) for name in names])
        for name, kind in columns.items():
            batch = batch.append_column(name, pyarrow.array([line[name] for line in lines], kind))
        return batch


def _asked_columns(work: Work, names: Sequence[str]) -> dict[str, Any]:
    """The columns that only some jobs have, by the settings and the fields that ask for them."""
    asked = {name for name, value in (work.engine | work.sampling).items() if value is not None}
    asked |= set(map(plain_name, work.recipe.fields_named(dict.fromkeys(names), ROW_SETTINGS)))
    columns = {
        "reasoning": (str, {"reasoning_parser", "thinking_token_budget", "tools"}),
        "tool_calls": (list, {"tools"}),
        "prompt_logprobs": (list, {"prompt_logprobs"}),
    }
    return {output_name(name, names): kind for name, (kind, causes) in columns.items() if causes & asked}


def _dataset_rows(batch: Any) -> Iterator[Row]:
    for number, row in enumerate(map(Row.of, arrow_records(batch)), 1):
        row.number = number
        row.identity = row_digest(row).decode()  # a dataset's rows have no lasting order to draw seeds from
        yield row


def _outcome(result: Result, columns: Mapping[str, Any]) -> dict[str, Any]:
    """The values of the new columns. Lists and objects that have no type of their own become JSON text."""
    line = json.loads(result.line)
    outcome = {name: line.get(name, False if kind is bool else None) for name, kind in columns.items()}
    outcome |= {name: json.dumps(line[name]) for name, kind in columns.items() if kind in (list, dict) and name in line}
    outcome["error"] = result.error and result.error.partition(": ")[2]
    return outcome


def _import_ray() -> Any:
    try:
        import ray
        import ray.data
    except ImportError:
        raise UnsupportedError('Ray is not installed: run  pip install ".[ray]"  in the accel checkout') from None
    return ray


def _plan_pool(work: Work, wanted: int | None) -> _Pool:
    """Refuses engines that the cluster can never have room for, since Ray would wait for them for ever."""
    ray = _import_ray()
    live, scaled_up = ray.cluster_resources(), _autoscaler_limits(ray)
    most_gpus = max(live.get("GPU", 0), scaled_up.get("GPU", 0))
    if most_gpus:
        each = work.engine.get("tensor_parallel_size", 1)
        running = int(live.get("GPU", 0) // each)
        engines = max(running, 1) if wanted is None else wanted
        _check_room(engines, int(most_gpus // each), "GPU")
        if engines > running:
            log.info("The cluster has GPUs for %d of %d engines; the others wait for it to grow", running, engines)
        return _Pool(engines, gpus=each, cpus=0)

    engines = 1 if wanted is None else wanted
    if work.engine.get("backend") == "triton":
        log.info("The cluster has no GPU, so the engines wait for GPUs to join it")
        return _Pool(engines, gpus=work.engine.get("tensor_parallel_size", 1), cpus=0)
    most_cpus = int(max(live.get("CPU", 0), scaled_up.get("CPU", 0)))
    _check_room(engines, most_cpus, "CPU")
    log.info("The cluster has no GPU, so the engines run on CPUs; with the triton backend they would wait for GPUs")
    # Engines that reserved every CPU would starve the tasks that read their rows and write their results.
    return _Pool(engines, gpus=0, cpus=1 if engines < most_cpus else 0)


def _autoscaler_limits(ray: Any) -> dict[str, int]:
    """The most of each resource that the cluster can grow to. Ray has no public call for it, and older ones none."""
    try:
        limits = ray._private.state.state.get_max_resources_from_cluster_config
    except AttributeError:
        return {}
    return {} if ray.util.client.ray.is_connected() else limits() or {}  # a client cannot see the cluster's state


def _check_room(engines: int, room: int, kind: str) -> None:
    if not 1 <= engines <= room:
        raise RequestError(f"{engines} engines were asked for, and the cluster has {kind}s for {room}")


def _map(dataset: Any, stage: type, work: Work, pool: _Pool, batch_size: int) -> Any:
    return dataset.map_batches(
        stage,
        fn_constructor_args=(work,),
        compute=_import_ray().data.ActorPoolStrategy(size=pool.engines),
        batch_size=batch_size,
        batch_format="pyarrow",
        num_gpus=pool.gpus,
        num_cpus=pool.cpus,
    )
