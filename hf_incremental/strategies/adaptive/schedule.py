"""The paper's "ML-Ops": how far one check moves α and the shut-off share."""

from dataclasses import dataclass

from hf_incremental.config import DEFAULT_SHARE

# Where no limit is stated, the old rows' loss may rise by this share of what the new rows' loss has fallen.
FAIR_PRICE = 0.25
# Protection eases, whatever is forgotten, once the new rows' gain is below this share of its best.
KEPT_GAIN = 0.9
# A stated limit is aimed at from below, since the rows that measure it are few.
MARGIN = 0.7
# One check moves α or λ, and the odds of the shut-off share, by at most these steps, up or down.
STRENGTH_STEP = 4.0
STRENGTH_RANGE = (1e-3, 1e3)
SHARE_ODDS_STEP = 2.0
SHARE_RANGE = (0.05, 0.98)


def excess(forgotten: float, allowed: float) -> float:
    """From −1, where nothing is forgotten, through 0 at what is allowed, to 1 at twice that or more."""
    if forgotten <= 0:
        return -1.0
    return min(1.0, forgotten / allowed - 1) if allowed > 0 else 1.0


def fair_excess(forgotten: float, gain: float, best_gain: float) -> float:
    """Where no limit is stated. Holding weights lowers the gain, so a price in the present gain feeds on itself."""
    return -1.0 if gain < KEPT_GAIN * best_gain or best_gain <= 0 else excess(forgotten, FAIR_PRICE * best_gain)


@dataclass(frozen=True)
class Adaptation:
    strength: float = 1.0
    """The factor on α, or on EWC's λ."""
    share: float = DEFAULT_SHARE

    def after(self, excess: float) -> Adaptation:
        """Both move by multiples, since the right values are not known to an order of magnitude."""
        odds = self.share / (1 - self.share) * SHARE_ODDS_STEP**excess
        strength = self.strength * STRENGTH_STEP**excess
        return Adaptation(_within(strength, STRENGTH_RANGE), _within(odds / (1 + odds), SHARE_RANGE))


def _within(value: float, limits: tuple[float, float]) -> float:
    return min(max(value, limits[0]), limits[1])
