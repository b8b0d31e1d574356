"""Estimating the time of all the stock jobs from a random sample of them."""

import math
import statistics


def estimate_total(sample, ranks):
    """The total seconds and their standard error. `sample` has (ranks, seconds), and `ranks` every job's.

    A job's time grows with its ranks, which are known for all jobs, so this is the regression estimator.
    """
    sampled, seconds = zip(*sample, strict=True)
    if len(sample) == len(ranks):
        return sum(seconds), 0.0
    if len(set(sampled)) > 1:
        slope, intercept = statistics.linear_regression(sampled, seconds)
    else:
        slope, intercept = 0.0, statistics.mean(seconds)
    residual = sum((took - intercept - slope * count) ** 2 for count, took in sample) / (len(sample) - 2)
    spread = len(sample) * statistics.pvariance(sampled)
    leverage = (statistics.mean(ranks) - statistics.mean(sampled)) ** 2 / spread if spread else 0.0
    variance = residual * (1 / len(sample) - 1 / len(ranks) + leverage)
    return len(ranks) * intercept + slope * sum(ranks), len(ranks) * math.sqrt(variance)
