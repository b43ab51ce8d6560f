"""Collects each round's figures, saves them, and prints Markdown tables."""

import json
import math
import statistics
import sys
from collections import defaultdict

from benchmarks.machine import BUILD


class Results:
    """Figures by name, within cases. The file is rewritten after each run, so a late failure loses none."""

    def __init__(self, scenario):
        self.path = BUILD / f"{scenario}.json"
        self.cases = defaultdict(list)

    @classmethod
    def saved(cls, scenario):
        results = cls(scenario)
        results.cases.update(json.loads(results.path.read_text()))
        return results

    def __contains__(self, case):
        return case in self.cases

    def add(self, case, figures):
        self.cases[case].append(figures)
        print(f"{case}:", *(f"{name}={number(value)}" for name, value in figures.items()), file=sys.stderr)
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.path.write_text(json.dumps(self.cases, indent=1))

    def values(self, case, name):
        return [figures[name] for figures in self.cases[case]]

    def median(self, case, name):
        return statistics.median(self.values(case, name))

    def spread(self, case, name):
        values = self.values(case, name)
        extremes = f" ({number(min(values))} to {number(max(values))})" if len(values) > 1 else ""
        return number(statistics.median(values)) + extremes

    def ratio(self, case, other, name):
        base = self.median(other, name)
        return self.median(case, name) / base if base else math.nan

    def paired(self, case, other, name):
        """The median of the rounds' own ratios, which the machine's changing speed disturbs least."""
        pairs = zip(self.values(case, name), self.values(other, name), strict=True)
        ratios = [ours / base if base else math.nan for ours, base in pairs]
        return f"{number(statistics.median(ratios))} ({number(min(ratios))} to {number(max(ratios))})"

    def errors(self, case):
        return sum(self.values(case, "errors"))

    def load_cells(self, case):
        """The cells under `LOAD_COLUMNS`."""
        spreads = (self.spread(case, name) for name in ("rate", "p50_ms", "p99_ms"))
        return [*spreads, self.median(case, "cpu_us"), self.errors(case)]


LOAD_COLUMNS = ["A second", "p50 ms", "p99 ms", "CPU µs each", "Errors"]


def number(value):
    return f"{value:,.0f}" if isinstance(value, int) or abs(value) >= 100 else f"{round(value, 4):.3g}"


def table(columns, rows):
    if rows := list(rows):
        print()
        for row in (columns, ["---"] * len(columns), *rows):
            print("|", " | ".join(cell if isinstance(cell, str) else number(cell) for cell in row), "|")


def summary(rows):
    """Prints figures that are derived from the runs, each as a description and a number."""
    table(["Measure", "Result"], rows)
