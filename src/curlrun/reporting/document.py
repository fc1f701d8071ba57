"""The parts of a report, independent of the output format. Every string in them is unescaped text."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

type LineStyle = Literal["line", "marked", "dashed", "points", "bar"]
type Part = Table | Plot | Gallery


class MetricCell(str):
    """A formatted number that retains its unrounded values, for W&B and report.csv."""

    value: float | None = None
    error: float | None = None  # a standard deviation, or the half-width of an interval
    is_best: bool = False  # shown in bold


def format_metric(value: float | None, error: float | None = None, digits: int = 1, sign: str = "") -> MetricCell:
    """Format `value ± error`, or a dash if `value` is None. `sign` is the sign option of `format`."""
    text = "–" if value is None else f"{value:{sign}z.{digits}f}"
    cell = MetricCell(text if error is None else f"{text} ± {error:.{digits}f}")
    cell.value = value
    cell.error = error
    return cell


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]
    notes: list[str] = field(default_factory=list)
    text_column_count: int = 1  # the remaining columns hold numbers, and are right-aligned

    def get_numeric_columns(self) -> dict[str, list[str | float | None]]:
        """Return the columns by title, with each `MetricCell` as a number and its error in a separate column."""
        columns: dict[str, list[str | float | None]] = {}
        for title, *cells in zip(self.header, *self.rows, strict=True):
            is_numeric = all(isinstance(cell, MetricCell) for cell in cells)
            columns[title] = [getattr(cell, "value", None) if is_numeric else str(cell) for cell in cells]
            if any(getattr(cell, "error", None) is not None for cell in cells):
                columns[f"{title} ±"] = [getattr(cell, "error", None) for cell in cells]
        return columns


@dataclass(frozen=True)
class Series:
    label: str
    x: Sequence[float]
    y: Sequence[float]
    error: list[float] | None = None
    style: LineStyle = "marked"
    color_index: int | None = None  # by default, the index of the series in its plot


@dataclass(frozen=True)
class Plot:
    title: str
    x_label: str
    y_label: str
    series: list[Series]
    log_axes: Literal["", "x", "y", "xy"] = ""
    notes: list[str] = field(default_factory=list)
    x_categories: list[str] | None = None  # the labels of x = 0, 1, ...


@dataclass(frozen=True)
class Tile:
    caption: str
    text: str | None = None
    png: bytes | None = None


@dataclass(frozen=True)
class Gallery:
    """Items of the user's data. They appear only in local HTML files."""

    title: str
    rows: list[list[Tile]]
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class ReportSection:
    title: str
    parts: list[Part]
    notes: list[str] = field(default_factory=list)

    @property
    def tables(self) -> list[Table]:
        return [part for part in self.parts if isinstance(part, Table)]

    @property
    def plots(self) -> list[Plot]:
        return [part for part in self.parts if isinstance(part, Plot)]


@dataclass(frozen=True)
class ReportDocument:
    title: str
    sections: list[ReportSection]
    summary: list[str] = field(default_factory=list)  # the paragraphs above the first section
