"""Scores across environments, after Agarwal et al., 2021 (arXiv 2108.13264).

A resample is written as a weight for each run. Every environment weighs the same, however many
seeds it has.
"""

import numpy as np
import scipy.stats

from .estimates import Estimate


class Resamples:
    """Runs drawn again within each environment. The first row of `weights` is the sample itself."""

    def __init__(self, sizes: list[int], count: int = 2000, seed: int = 0) -> None:
        random, self.sizes = np.random.default_rng(seed), np.array(sizes)
        drawn = [random.multinomial(size, np.full(size, 1 / size), count) for size in sizes]
        counts = np.vstack([np.ones(sum(sizes)), np.hstack(drawn)])
        self.weights = counts / np.repeat(self.sizes * len(sizes), sizes)
        self.starts = np.cumsum(sizes) - self.sizes

    def estimate(
        self, values: np.ndarray, least: float = -np.inf, most: float = np.inf
    ) -> Estimate:
        """From a statistic's value under each row of weights.

        Percentiles alone are too narrow with few seeds. They are moved out by what resampling loses
        of the variance, and by Student's t for the uncertainty of that variance.
        """
        centre, fewest = values[0], self.sizes.min()
        if fewest < 2:
            return Estimate(centre, centre * np.nan, centre * np.nan)
        # Environments seldom vary alike, so only half of their degrees of freedom are counted.
        freedom = max((self.sizes - 1).sum() / 2, fewest - 1)
        widening = np.sqrt(fewest / (fewest - 1)) * scipy.stats.t.ppf(0.975, freedom) / 1.96
        low, high = np.percentile(values[1:], [2.5, 97.5], axis=0) - centre
        low, high = centre + widening * np.minimum(low, 0), centre + widening * np.maximum(high, 0)
        return Estimate(centre, np.maximum(low, least), np.minimum(high, most))

    def interquartile_mean(self, scores: np.ndarray) -> Estimate:
        order, cut = np.argsort(scores), len(scores) // 4 / len(scores)
        reached = np.clip(np.cumsum(self.weights[:, order], axis=1), cut, 1 - cut)
        return self.estimate(np.diff(reached, prepend=cut) @ scores[order] / (1 - 2 * cut))

    def median(self, scores: np.ndarray) -> Estimate:
        """Of the environments' means."""
        means = np.add.reduceat(self.weights * scores, self.starts, axis=1) * len(self.sizes)
        return self.estimate(np.median(means, axis=1))

    def mean(self, scores: np.ndarray) -> Estimate:
        return self.estimate(self.weights @ scores)

    def optimality_gap(self, scores: np.ndarray) -> Estimate:
        return self.estimate(self.weights @ np.maximum(1 - scores, 0), least=0)

    def profile(self, scores: np.ndarray, thresholds: np.ndarray) -> Estimate:
        """The share of runs that score above each threshold."""
        return self.estimate(self.weights @ (scores[:, None] > thresholds), 0, 1)

    def split(self, array: np.ndarray) -> list[np.ndarray]:
        return np.split(array, self.starts[1:], axis=-1)


def probability_of_improvement(ours: list[np.ndarray], theirs: list[np.ndarray]) -> Estimate:
    """That one of our runs beats one of theirs on a random environment. A tie counts half."""
    first = Resamples([len(scores) for scores in ours])
    second = Resamples([len(scores) for scores in theirs], seed=1)
    total = np.zeros(len(first.weights))
    pairs = zip(ours, first.split(first.weights), theirs, second.split(second.weights), strict=True)
    for our_scores, our_weights, their_scores, their_weights in pairs:
        order = np.argsort(their_scores)
        beaten = np.pad(np.cumsum(their_weights[:, order], axis=1), ((0, 0), (1, 0)))
        ranked = their_scores[order]
        below, up_to = ranked.searchsorted(our_scores), ranked.searchsorted(our_scores, "right")
        total += (our_weights * (beaten[:, below] + beaten[:, up_to]) / 2).sum(axis=1) * len(ours)
    return min(first, second, key=lambda each: each.sizes.min()).estimate(total, 0, 1)
