"""Scores across environments, after Agarwal et al., 2021 (arXiv 2108.13264).

A resample is written as a weight for each run. Every environment weighs the same, however many
seeds it has.
"""

from typing import Any

import numpy as np
import scipy.stats

from .estimates import FEWEST_TO_TRIM, Estimate

SHARES = np.linspace(0, 1, 1001)  # among which the ends of a share's interval are sought
HALF_A_SHARE_STEP = SHARES[1] / 2
NORMAL_95 = 1.96  # deviations, on each side of a normal mean


def without_interval(centre: Any) -> Estimate:
    unknown = centre * np.nan
    return Estimate(centre, low=unknown, high=unknown)


class Resamples:
    """Runs drawn again within each environment. The first row of `weights` is the sample itself."""

    def __init__(self, sizes: list[int], count: int = 2000, seed: int = 0) -> None:
        random = np.random.default_rng(seed)
        self.sizes = np.array(sizes)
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
        centre = values[0]
        fewest = self.sizes.min()
        if fewest < 2:
            return without_interval(centre)
        # Environments seldom vary alike, so only half of their degrees of freedom are counted.
        freedom = max((self.sizes - 1).sum() / 2, fewest - 1)
        lost_in_resampling = np.sqrt(fewest / (fewest - 1))
        widening = lost_in_resampling * scipy.stats.t.ppf(0.975, freedom) / NORMAL_95
        below, above = np.percentile(values[1:], [2.5, 97.5], axis=0) - centre
        low = centre + widening * np.minimum(below, 0)
        high = centre + widening * np.maximum(above, 0)
        return Estimate(centre, np.maximum(low, least), np.minimum(high, most))

    def interquartile_mean(self, scores: np.ndarray) -> Estimate:
        """Where there are too few runs in all to trim, their mean."""
        order = np.argsort(scores)
        cut = len(scores) // 4 / len(scores) if len(scores) >= FEWEST_TO_TRIM else 0
        reached = np.clip(np.cumsum(self.weights[:, order], axis=1), cut, 1 - cut)
        kept_weights = np.diff(reached, prepend=cut)
        return self.estimate(kept_weights @ scores[order] / (1 - 2 * cut))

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
        resampled = self.estimate(self.weights @ (scores[:, None] > thresholds), 0, 1)
        # Where all runs agree, so do all resamples. Wilson's interval knows how few they were.
        runs = 1 / np.sum(self.weights[0] ** 2)
        variances = SHARES * (1 - SHARES) / runs
        low, high = np.transpose([score_interval(share, variances) for share in resampled.centre])
        is_unanimous = resampled.low == resampled.high
        return Estimate(
            centre=resampled.centre,
            low=np.where(is_unanimous, low, resampled.low),
            high=np.where(is_unanimous, high, resampled.high),
        )


def score_interval(seen: float, variances: np.ndarray, slack: float = 0) -> tuple[float, float]:
    """The least and greatest of SHARES under which what was seen is within 1.96 deviations."""
    reach = NORMAL_95 * np.sqrt(variances) + slack + HALF_A_SHARE_STEP
    plausible = SHARES[abs(SHARES - seen) <= reach]
    return min(plausible[0], seen), max(plausible[-1], seen)


def probability_of_improvement(ours: list[np.ndarray], theirs: list[np.ndarray]) -> Estimate:
    """That one of our runs beats one of theirs on a random environment. A tie counts half.

    Resampling two seeds gives the same few pairs again, and so a certainty that is not there. The
    interval is Newcombe's, 2006, with each environment's variance from Hanley and McNeil, 1982.
    """
    wins = []
    variances = np.zeros_like(SHARES)
    spread = (1 - SHARES) / (2 - SHARES) + SHARES / (1 + SHARES)
    for our_scores, their_scores in zip(ours, theirs, strict=True):
        signs = np.sign(our_scores[:, None] - their_scores)
        wins.append((1 + signs.mean()) / 2)
        seeds = sum(signs.shape) / 2
        variances += SHARES * (1 - SHARES) * (1 + (seeds - 1) * spread) / signs.size
    centre = np.mean(wins)
    if min(map(len, ours + theirs)) < 2:
        return without_interval(centre)
    pairs = sum(len(one) * len(other) for one, other in zip(ours, theirs, strict=True))
    low, high = score_interval(centre, variances / len(ours) ** 2, slack=0.5 / pairs)
    return Estimate(centre, np.array(low), np.array(high))
