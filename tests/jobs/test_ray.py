"""On a cluster of this machine alone, in a process of its own. Run as a script, this file is that process."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.conftest import TINY_OPTIONS
from tests.jobs.helpers import read_results

RECORDS = [{"text": "one", "error": 1}, {"text": "", "error": 2}, {"text": "three", "error": 3}]


@pytest.mark.slow
def test_every_row_comes_out_once_though_a_worker_is_killed(sampled_job, tiny_llm, tmp_path):
    from accel import SamplingParams

    pytest.importorskip("ray.data")
    (model, source, *_), expected = sampled_job(3000)
    # Without this file in its home, Ray asks the clouds' metadata servers where it is, even with statistics off.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    with tempfile.TemporaryDirectory() as short:  # Ray's sockets need a short path
        private = {"HOME": str(tmp_path), "RAY_TMPDIR": short, "RAY_USAGE_STATS_ENABLED": "0"}
        loopback_only = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
        done = subprocess.run(
            [sys.executable, "-m", "tests.jobs.test_ray", model, source, tmp_path],
            env=os.environ | private | loopback_only,
            cwd=Path(__file__).parents[2],
            capture_output=True,
            text=True,
            timeout=900,
        )
    assert done.returncode == 0, done.stderr[-6000:]
    assert read_results(tmp_path / "out.jsonl") == expected

    one, empty, three = sorted(json.loads((tmp_path / "dataset.json").read_text()), key=lambda row: row["input_error"])
    direct = tiny_llm.generate(["Say one", "Say three"], SamplingParams(temperature=0, max_tokens=4))
    assert [one["generated_text"], three["generated_text"]] == [result.outputs[0].text for result in direct]
    assert one["error"] is None and empty["error"].startswith("the prompt is empty") and three["text"] == "three"


def on_the_cluster(model, source, folder):
    import psutil
    import ray

    from accel import SamplingParams
    from accel.jobs import generate_dataset
    from accel.jobs.job import Job, run_job
    from accel.jobs.ray_data import run_on_ray

    def with_a_kill(*arguments):
        for index, result in enumerate(run_on_ray(2, *arguments)):
            if index == 0:
                ours = psutil.Process().children(recursive=True)
                workers = [x for x in ours if x.status() != "zombie" and "MapWorker" in " ".join(x.cmdline())]
                assert len(workers) == 2
                workers[0].kill()
            yield result

    ray.init("local", num_cpus=2, num_gpus=0, include_dashboard=False, object_store_memory=200_000_000)
    try:
        settings = {"sampling": {"max_tokens": 3, "temperature": 1.0}, "engine": TINY_OPTIONS}
        run_job(Job(model, source, f"{folder}/out.jsonl", **settings), with_a_kill)
        params = SamplingParams(temperature=0, max_tokens=4)
        dataset = generate_dataset(ray.data.from_items(RECORDS), model, params, template="Say {text}", **TINY_OPTIONS)
        Path(folder, "dataset.json").write_text(json.dumps(dataset.take_all()))
    finally:
        ray.shutdown()


if __name__ == "__main__":
    on_the_cluster(*sys.argv[1:])
