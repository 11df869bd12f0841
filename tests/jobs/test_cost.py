"""What a job holds, compiles and uploads, by counting."""

from types import SimpleNamespace

import pytest

from accel.engine.loop import automata
from accel.jobs import parallel, rows, worker
from accel.text import token_table


@pytest.fixture
def counts(monkeypatch):
    """How many tables are built, and how many are copied to the device."""
    counts = SimpleNamespace(built=0, uploaded=0)
    build, upload = token_table.TokenTables.build, automata._upload

    def counted_build(*arguments):
        counts.built += 1
        return build(*arguments)

    def counted_upload(*arguments):
        counts.uploaded += 1
        return upload(*arguments)

    monkeypatch.setattr(token_table.TokenTables, "build", counted_build)
    monkeypatch.setattr(automata, "_upload", counted_upload)
    return counts


def test_each_of_twenty_schemas_is_built_and_uploaded_once(run, tiny_llm, counts):
    schemas = [{"const": f"s{index}"} for index in range(20)]
    results = run([{"prompt": f"{i:03}", "guided_json": schemas[i % 20], "max_tokens": 8} for i in range(200)])
    assert [line["generated_text"] for line in results] == [f'"s{i % 20}"' for i in range(200)]
    assert (counts.built, counts.uploaded) == (20, 20)


def test_so_is_each_of_more_constraints_than_the_device_holds(run, tiny_llm, counts):
    results = run([{"prompt": f"{i:03}", "guided_choice": [f"c{i % 300}"], "max_tokens": 8} for i in range(900)])
    assert [line["generated_text"] for line in results] == [f"c{i % 300}" for i in range(900)]
    assert (counts.built, counts.uploaded) == (300, 300)
    assert tiny_llm.stats.busy_slots > 0.9 * 4 * tiny_llm.stats.steps


@pytest.mark.parametrize("prompt", ["a", ""])
def test_large_rows_are_read_no_further_ahead_than_the_limit(run, on_tiny, monkeypatch, prompt):
    monkeypatch.setattr(worker, "HELD_BYTES", 100_000)
    held = most = 0

    def runner(work, source, count):
        def counted():
            nonlocal held, most
            for row in source:
                held += 1
                most = max(most, held)
                yield row

        nonlocal held
        for result in on_tiny(work, counted(), count):
            held -= 1
            yield result

    results = run([{"prompt": prompt, "unused": "x" * 10_000}] * 60, runner=runner)
    assert most == 10 and [len(line["unused"]) for line in results] == [10_000] * 60


def test_a_worker_is_sent_large_rows_a_few_at_a_time():
    source = (rows.Row(number, number=number, size=rows.CHUNK_BYTES // 3 + 1) for number in range(1, 8))
    seat = parallel._Seat(0, None, workers=1, share=7)
    chunks = [[row.number for row in parallel._next_chunk(seat, source)] for _ in range(4)]
    assert chunks == [[1, 2, 3], [4, 5, 6], [7], []]
