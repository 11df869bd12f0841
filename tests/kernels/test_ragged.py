import jax
import numpy as np
import pytest

from accel_kernels import ragged, ragged_batch


def test_the_public_fields():
    batch = ragged_batch([[7, 3], [-1, -1], [5, 9]], [2, 0, 1], [3, 2, 0], num_tokens=5, page_size=4)
    assert batch.sequence.tolist() == [0, 0, 2, 2, 2]
    assert batch.positions.tolist() == [3, 4, 0, 0, 0]
    assert batch.live.tolist() == [True, True, True, False, False]
    assert batch.query_start.tolist() == [0, 2, 2, 3]
    assert batch.pages.tolist() == [7, 3, 5, -1, -1]


@pytest.mark.parametrize(("sequences", "tokens"), [(256, 1), (256, 8), (3, 700), (40, 300)])
def test_the_work_lists_cover_each_row_once(sequences, tokens):
    for seed in range(25):
        rng = np.random.default_rng(seed)
        new = rng.multinomial(tokens, rng.dirichlet(np.full(sequences + 1, 0.1 + seed % 3)))[:-1]
        cached, enabled = rng.integers(0, 300, sequences), rng.random(sequences) < 0.9
        table = np.zeros((sequences, 16), int)
        batch = ragged_batch(table, new, cached, num_tokens=tokens, page_size=64, enabled=enabled)
        want = [
            (s, cached[s] + i, cached[s] + new[s]) if enabled[s] else None
            for s in range(sequences)
            for i in range(new[s])
        ]
        want += [None] * (tokens - len(want))

        for lists in ([batch.tokens], [batch.singles, batch.spans]):
            rows = []
            for work in map(np.asarray, lists):
                used = work[: work[0, ragged.ITEMS]]
                assert used[:, ragged.COUNT].all() and not work[len(used) :, ragged.COUNT].any()
                assert (work[:, ragged.KEYS] == used[:, ragged.LENGTH].sum()).all()
                for row, count, sequence, position, length in used[:, :5]:
                    assert count <= ragged.SPAN
                    rows += [(row + i, (sequence, position + i, length) if length else None) for i in range(count)]
            assert sorted(rows) == list(enumerate(want))
        assert (np.diff(np.asarray(batch.singles)[:, ragged.LENGTH]) <= 0).all()


@pytest.mark.parametrize(
    ("new", "cached", "live"),
    [
        ([2, 3], [0, 0], [1, 1, 0, 0]),  # more tokens than rows
        ([2, 1], [7, 0], [0, 0, 1, 0]),  # past the end of the table
        ([1, 1], [-1, 2**31 - 1], [0, 0, 0, 0]),
        ([-3, 1], [0, 0], [1, 0, 0, 0]),
        ([4, 0], [0, 0], [0, 0, 0, 0]),  # over max_query_len
    ],
)
def test_a_traced_sequence_that_does_not_fit_is_disabled(new, cached, live):
    def build(new, cached):
        return ragged_batch(np.zeros((2, 2), np.int32), new, cached, num_tokens=4, page_size=4, max_query_len=3)

    assert jax.jit(build)(np.int32(new), np.int32(cached)).live.tolist() == live
