import numpy as np

from serve_app.engine.draws import uniform


def test_draws_are_uniform_and_unrelated_across_seeds_and_positions():
    draws = np.array([[uniform(seed, position) for position in range(200)] for seed in range(200)])
    counts = np.histogram(draws, 20, (0, 1))[0]
    assert ((counts - 2000) ** 2 / 2000).sum() < 43.8  # chi-squared, 19 degrees, p = 0.001
    for a, b in (
        (draws[1:], draws[:-1]),
        (draws[:, 1:], draws[:, :-1]),
        (draws[1:, :-1], draws[:-1, 1:]),
    ):
        assert abs(np.corrcoef(a.ravel(), b.ravel())[0, 1]) < 0.02
