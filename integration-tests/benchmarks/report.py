"""What a benchmark found, as tables that read well both as text and as Markdown."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from rounds import CLIENT_CPU, SERVER_CPU, THROUGHPUT, Figures

EFFICIENCY = "(GiB/s)² per core"
# By row and then column.
Table = dict[str, dict[str, "float | Target"]]


@dataclass(frozen=True)
class Target:
    value: float
    limit: float
    at_most: bool

    def shortfall(self) -> float:
        """The factor by which it must improve. It is met at 1 or less."""
        return self.value / self.limit if self.at_most else self.limit / max(self.value, 1e-9)


@dataclass
class Report:
    tables: dict[str, Table] = field(default_factory=dict)
    # Every figure of every contender, which a page folds away.
    details: dict[str, Table] = field(default_factory=dict)
    # The titles of the tables to draw, and the rows of each.
    plots: dict[str, list[str]] = field(default_factory=dict)
    plots_lines: bool = False

    def add(self, title: str, row: str, column: str, value: float | Target) -> None:
        self.tables.setdefault(title, {}).setdefault(row, {})[column] = value

    def judge(
        self, title: str, row: str, column: str, value: float, limit: float, at_most: bool = False, applies: bool = True
    ) -> None:
        row = f"{row} (target {'≤' if at_most else '≥'} {limit:g})"
        self.add(title, row, column, Target(value, limit, at_most) if applies else value)

    def compare(self, what: str, load: str, results: Mapping[str, Figures], heading: str = THROUGHPUT) -> str:
        """Adds a column of one figure, and the rest as details. Returns the table's title."""
        title = f"{what}, {heading}"
        for name, figures in results.items():
            self.add(title, name, load, figures[heading])
            details = self.details.setdefault(what, {})[f"{load}, {name}"] = dict(figures)
            if cpu_ms_per_gib := figures.get(SERVER_CPU, 0) + figures.get(CLIENT_CPU, 0):
                details[EFFICIENCY] = figures[THROUGHPUT] / (cpu_ms_per_gib / 1e3)
        return title

    def plot(self, title: str, rows: Mapping[str, object]) -> None:
        self.plots[title] = list(dict.fromkeys([*self.plots.get(title, []), *rows]))

    def targets(self) -> dict[str, Target]:
        return {
            f"{title}: {row}, {column}": value
            for title, table in self.tables.items()
            for row, values in table.items()
            for column, value in values.items()
            if isinstance(value, Target)
        }

    def missed(self) -> list[str]:
        """The worst first."""
        worst_first = sorted(self.targets().items(), key=lambda item: -item[1].shortfall())
        return [f"{name}: {number(target.value)}" for name, target in worst_first if target.shortfall() > 1]


def markdown(tables: Mapping[str, Table], aligned: bool = False) -> str:
    texts = []
    for title, table in tables.items():
        columns = list(dict.fromkeys(column for values in table.values() for column in values))
        lines = [[title, *columns], ["---"] * (1 + len(columns))]
        # Verdicts come after the figures that they rest on.
        for name, values in sorted(
            table.items(), key=lambda row: any(isinstance(it, Target) for it in row[1].values())
        ):
            lines.append([name, *(cell(values.get(column)) for column in columns)])
        widths = [max(map(len, column)) * aligned for column in zip(*lines, strict=True)]
        texts.append("".join(f"| {' | '.join(map(str.ljust, line, widths))} |\n" for line in lines))
    return "\n".join(texts)


def cell(value: float | Target | None) -> str:
    if isinstance(value, Target):
        return f"**{number(value.value)}** ✗" if value.shortfall() > 1 else number(value.value)
    return "" if value is None else number(value)


def number(value: float) -> str:
    return f"{value:,.{0 if value >= 100 or value == 0 else 1 if value >= 10 else 2 if value >= 0.1 else 3}f}"
