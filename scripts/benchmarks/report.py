"""Figures, their targets, and the table that shows them."""

from dataclasses import dataclass


@dataclass
class Row:
    """The target bounds `ours / theirs`, or `ours` itself when there is nothing to compare with."""

    work: str
    ours: float
    theirs: float | None = None
    unit: str = "s"
    at_most: float | None = None
    at_least: float | None = None
    speedup: bool = False  # Judge `theirs / ours`: how many times as fast.

    @property
    def figure(self):
        if self.theirs is None:
            return self.ours
        return self.theirs / self.ours if self.speedup else self.ours / self.theirs

    @property
    def missed(self):
        too_high = self.at_most is not None and self.figure > self.at_most
        return too_high or (self.at_least is not None and self.figure < self.at_least)

    def cells(self):
        compared = self.theirs is not None
        target = ", ".join(
            f"{sign} {bound:g}×" if compared else f"{sign} {_amount(bound, self.unit)}"
            for sign, bound in (("≥", self.at_least), ("≤", self.at_most))
            if bound is not None
        )
        return (
            self.work,
            _amount(self.ours, self.unit),
            _amount(self.theirs, self.unit) if compared else "",
            f"{self.figure:.2f}×{' as fast' * self.speedup}" if compared else "",
            target,
            target and ("MISSED" if self.missed else "met"),
        )


def _amount(value, unit):
    if unit == "s" and value < 0.9995:
        value, unit = (value * 1e3, "ms") if value >= 0.9995e-3 else (value * 1e6, "µs")
    return f"{value:{'.3g' if value < 999.5 else ',.0f'}} {unit}".rstrip()


def table(rows):
    lines = [("Work", "gatewayd", "Against", "Ratio", "Target", "Result"), *map(Row.cells, rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)
