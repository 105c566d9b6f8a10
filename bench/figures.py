"""Measured figures, their targets, and the table that shows them."""

import dataclasses
import statistics
from typing import Any, Optional, Sequence

HEADING = ("what", "figure", "beside", "ratio", "target", "met")


@dataclasses.dataclass
class Figure:
    """A target bounds the ratio where there is a reference, and else the figure itself."""

    what: str
    samples: Sequence[float] = ()
    unit: str = ""
    beside: str = ""
    reference: Sequence[float] = ()
    at_least: Optional[float] = None
    at_most: Optional[float] = None
    note: str = ""  # stands in for samples that could not be taken
    section: str = ""  # of the benchmark, which fills it in

    @property
    def value(self) -> float:
        return statistics.median(self.samples)

    @property
    def ratio(self) -> Optional[float]:
        base = statistics.median(self.reference) if self.reference else 0
        return self.value / base if base else None

    @property
    def met(self) -> Optional[bool]:
        if not self.samples or (self.at_least is None and self.at_most is None):
            return None
        judged = self.value if self.ratio is None else self.ratio
        return ((self.at_least is None or judged >= self.at_least)
                and (self.at_most is None or judged <= self.at_most))

    def cells(self) -> tuple[str, ...]:
        if not self.samples:
            return (self.what, "-", self.note, "", "", "")
        beside = self.beside
        if self.reference:
            beside += f": {amount(statistics.median(self.reference), self.unit)}"
        unit = "" if self.reference else self.unit
        target = " ".join(f"{sign} {amount(bound, unit, exact=True)}" for sign, bound
                          in ((">=", self.at_least), ("<=", self.at_most)) if bound is not None)
        return (self.what, amount(self.value, self.unit), beside,
                "" if self.ratio is None else f"{self.ratio:.2f}", target,
                {None: "", True: "yes", False: "NO"}[self.met])

    def to_json(self) -> dict[str, Any]:
        derived = {"value": self.value, "ratio": self.ratio} if self.samples else {}
        return {**dataclasses.asdict(self), **derived, "met": self.met}

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Figure":
        return cls(**{field.name: fields[field.name] for field in dataclasses.fields(cls)})


def amount(number: float, unit: str, exact: bool = False) -> str:
    decimals = 0 if abs(number) >= 100 else 1 if abs(number) >= 10 else 2
    if exact or number == int(number):
        text = f"{number:,.10g}"
    else:
        text = f"{number:,.{decimals}f}" if abs(number) >= 1 else f"{number:.3g}"
    return f"{text} {unit}".strip()


def text_table(figures: Sequence[Figure]) -> str:
    rows = [HEADING, *(figure.cells() for figure in figures)]
    sized = [HEADING, *(figure.cells() for figure in figures if figure.samples)]
    widths = [max(len(row[column]) for row in sized) for column in range(len(HEADING))]
    widths[0] = max(len(row[0]) for row in rows)
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def markdown_table(figures: Sequence[Figure]) -> str:
    """For the manual, which leaves the targets out."""
    rows = [HEADING, ("---",) * len(HEADING), *(figure.cells() for figure in figures)]
    return "\n".join(f"| {' | '.join(row[:HEADING.index('target')])} |" for row in rows)
