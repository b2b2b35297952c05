import numpy as np
import pytest

from kvlink.transport.fabrics import windows as runs


def stream(rng, nbytes):
    cuts = np.unique([0, nbytes, *rng.integers(0, nbytes, rng.integers(0, 200))])
    rows = np.stack([rng.permutation(len(cuts) - 1) * nbytes, np.diff(cuts)], axis=1)
    return np.array_split(rows, rng.integers(1, min(5, len(rows)) + 1))


def each_byte(starts, lengths):
    return np.concatenate([np.arange(at, at + n) for at, n in zip(starts, lengths, strict=True)])


@pytest.mark.parametrize("seed", range(20))
def test_windows_pair_every_byte_once_and_keep_their_bounds(monkeypatch, seed):
    monkeypatch.setattr(runs, "WINDOW_RUNS", 7)
    monkeypatch.setattr(runs, "WINDOW_BYTES", 50)
    rng = np.random.default_rng(seed)
    sides = [stream(rng, 1000) for _ in range(2)]
    wanted = [each_byte(*np.concatenate(side).T) for side in sides]
    windows = list(runs.windows(*(runs.Cursor(iter(side)) for side in sides)))
    assert all(len(w) <= 7 and w[:, 2].sum() <= 50 and w[:, 2].min() > 0 for w in windows)
    rows = np.concatenate(windows)
    for column in (0, 1):
        assert np.array_equal(each_byte(rows[:, column], rows[:, 2]), wanted[column])
