"""Rényi accounting of the sampled Gaussian mechanism, through dp-accounting."""

import math
from collections.abc import Mapping
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from fedloom.errors import missing_extra

# Whole orders have a quick closed form, where others need a series that may not converge.
_ORDERS = np.array([*range(2, 33), 40, 48, 64, 96, 128, 256, 512])
_DIGITS = 4


class Mechanism(NamedTuple):
    """One release of a sum, to which each unit adds at most 1 if it is drawn."""

    rate: float  # the chance that a unit is drawn; 1 where no credit is taken for that
    noise: float  # the standard deviation


def epsilon_of(releases: Mapping[Mechanism, int], delta: float) -> float:
    divergences = [count * _divergences(mechanism) for mechanism, count in releases.items() if count]
    return float(_library().rdp.compute_epsilon(_ORDERS, sum(divergences), delta)[0]) if divergences else 0.0


@cache
def calibrated(rate: float, releases: int, epsilon: float, delta: float) -> Mechanism:
    """With the least noise, rounded up, for which so many releases stay within the budget."""
    library = _library()

    def event(noise: float) -> Any:
        return library.SelfComposedDpEvent(_event(Mechanism(rate, noise)), releases)

    noise = library.calibrate_dp_mechanism(
        lambda: library.rdp.RdpAccountant(_ORDERS),
        event,
        epsilon,
        delta,
        library.LowerEndpointAndGuess(0.05, 2),
        tol=1e-4,
    )
    unit = 10 ** (_DIGITS - 1 - math.floor(math.log10(noise)))
    return Mechanism(rate, math.ceil(noise * unit) / unit)


def _library() -> Any:
    """It is an extra, and slow to import."""
    with missing_extra("privacy", "Differential privacy"):
        import dp_accounting
    return dp_accounting


def _event(mechanism: Mechanism) -> Any:
    return _library().PoissonSampledDpEvent(mechanism.rate, _library().GaussianDpEvent(mechanism.noise))


@cache
def _divergences(mechanism: Mechanism) -> Any:
    return _library().rdp.RdpAccountant(_ORDERS).compose(_event(mechanism)).rdp
