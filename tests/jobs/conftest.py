import pytest

from accel.jobs.job import Job, run_job
from accel.jobs.worker import Worker
from accel.package.facts import GenerationDefaults
from tests.conftest import TINY_OPTIONS
from tests.jobs.helpers import read_results, write_lines


@pytest.fixture(scope="session")
def on_tiny(tiny_llm):
    """A runner that uses the shared engine."""
    return lambda work, rows, count: Worker(work, tiny_llm).run(rows)


@pytest.fixture
def run(tiny, on_tiny, tmp_path):
    """Runs a job over rows or a file, with the shared engine, and gives its results."""

    def run(rows, output="out.jsonl", runner=on_tiny, model=tiny, engine=(), sampling=(), max_tokens=4, **flags):
        source = write_lines(tmp_path / "in.jsonl", rows) if isinstance(rows, list) else rows
        length = {} if max_tokens is None else {"max_tokens": max_tokens}
        settings = {"engine": TINY_OPTIONS | dict(engine), "sampling": length | dict(sampling)}
        run.tally = run_job(Job(str(model), str(source), str(tmp_path / output), **settings, **flags), runner)
        return read_results(tmp_path / output)

    return run


@pytest.fixture
def job_of(tmp_path):
    """Makes a function like `run` for another loaded model, with no flags but those that it is given."""

    def job_of(llm, model):
        def run(rows, output="out.jsonl", folder=None, model=model, **flags):
            source = write_lines(tmp_path / "in.jsonl", rows) if isinstance(rows, list) else rows
            engine = {"deterministic": True, "allowed_local_media_path": folder}
            job = Job(str(model), str(source), str(tmp_path / output), engine=engine, **flags)
            run_job(job, lambda work, rows, count: Worker(work, llm).run(rows))
            return read_results(tmp_path / output) if output.endswith(".jsonl") else tmp_path / output

        return run

    return job_of


@pytest.fixture(scope="session")
def sampled_job(tiny, on_tiny, tmp_path_factory):
    """Makes the arguments of a job of unseeded and bad rows, and what it gives when nothing disturbs it."""
    folder = tmp_path_factory.mktemp("sampled")

    def make(count):
        source, output = folder / f"{count}.jsonl", folder / f"{count}-results.jsonl"
        write_lines(source, ["{bad" if i % 50 == 7 else {"id": i, "prompt": f"{i % 9} and {i}"} for i in range(count)])
        sampling = {"max_tokens": 3, "temperature": 1.0}
        run_job(Job(str(tiny), str(source), str(output), sampling=sampling, engine=TINY_OPTIONS), on_tiny)
        return [tiny, source, "--max-tokens=3", "--temperature=1"], read_results(output)

    return make


@pytest.fixture
def sent(tiny_llm, monkeypatch):
    """The (ids, params) pairs that jobs give the shared engine."""
    pairs, stream = [], tiny_llm.stream
    monkeypatch.setattr(tiny_llm, "stream", lambda source: stream(pairs.append(x[:2]) or x for x in source))
    return pairs


@pytest.fixture
def use_template(tiny_llm, monkeypatch):
    """Gives the shared engine another chat template."""
    return lambda template: monkeypatch.setattr(tiny_llm.get_tokenizer(), "chat_template", template)


@pytest.fixture
def configure(tiny_llm, monkeypatch):
    """Gives the shared engine another generation config."""

    def configure(**config):
        monkeypatch.setattr(tiny_llm._package, "generation", GenerationDefaults(**config))

    return configure
