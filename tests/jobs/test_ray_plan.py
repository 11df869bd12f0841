"""What a job asks of a Ray cluster. The cluster is a stub, and nothing runs."""

from types import SimpleNamespace

import pytest

from accel import RequestError
from accel.jobs import generate_dataset, ray_data, rows
from accel.jobs.recipe import Recipe
from accel.jobs.work import Work


@pytest.fixture
def cluster(monkeypatch):
    """Stubs Ray with the resources that are `live`, and the `limits` that its autoscaler can grow to."""

    def cluster(live, limits=None):
        state = SimpleNamespace(get_max_resources_from_cluster_config=lambda: limits)
        ray = SimpleNamespace(
            cluster_resources=lambda: live,
            is_initialized=lambda: True,
            data=SimpleNamespace(ActorPoolStrategy=lambda size: size),
            util=SimpleNamespace(client=SimpleNamespace(ray=SimpleNamespace(is_connected=lambda: False))),
            _private=SimpleNamespace(state=SimpleNamespace(state=state)),
        )
        monkeypatch.setattr(ray_data, "_import_ray", lambda: ray)
        return ray

    return cluster


def asked(**options):
    """Engines, and the GPUs and CPUs of each."""
    dataset = SimpleNamespace(map_batches=lambda stage, **arguments: arguments)
    arguments = generate_dataset(dataset, "model", **options)
    return arguments["compute"], arguments["num_gpus"], arguments["num_cpus"]


@pytest.mark.parametrize(("cpus", "engines", "each"), [(4, 4, 0), (1, 1, 0), (4, 3, 1)])
def test_engines_on_cpus_leave_one_free(cluster, cpus, engines, each):
    cluster({"CPU": cpus})
    assert asked(concurrency=engines) == (engines, 0, each)


def test_engines_wait_for_gpu_workers_that_are_scaled_to_zero(cluster):
    cluster({"CPU": 4}, limits={"CPU": 68, "GPU": 8})
    assert asked() == (1, 1, 0)
    assert asked(concurrency=4, tensor_parallel_size=2) == (4, 2, 0)
    with pytest.raises(RequestError, match="9 engines were asked for, and the cluster has GPUs for 8"):
        asked(concurrency=9)


def test_a_cluster_that_is_partly_up_may_be_asked_for_all_that_it_can_grow_to(cluster):
    cluster({"CPU": 16, "GPU": 2}, limits={"GPU": 8})
    assert (asked(), asked(concurrency=8)) == ((2, 1, 0), (8, 1, 0))


def test_the_gpu_backend_waits_for_gpus_though_ray_tells_of_none(cluster):
    del cluster({"CPU": 4})._private
    assert (asked(), asked(backend="triton", concurrency=6)) == ((1, 0, 1), (6, 1, 0))


def test_large_rows_go_into_the_object_store_a_few_at_a_time(cluster):
    pytest.importorskip("pyarrow")
    ray, blocks = cluster({"CPU": 2}), []
    results = SimpleNamespace(iter_batches=lambda **options: ())
    ray.put = blocks.append
    ray.data.from_arrow_refs = lambda refs: SimpleNamespace(
        context=SimpleNamespace(), map_batches=lambda *_, **options: results
    )
    large = [rows.Row(line, size=rows.CHUNK_BYTES // 2) for line in range(6)]
    list(ray_data.run_on_ray(1, Work({}, {}, Recipe(), False, "model", 0), large, len(large)))
    assert len(blocks) == 3
