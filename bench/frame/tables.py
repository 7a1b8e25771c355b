"""What a suite returns: tables of plain data, with targets that the code judges."""

import statistics
from dataclasses import dataclass, field


@dataclass
class Target:
    """The summary counts together the rows that have the same `goal`."""

    goal: str
    value: float
    met: bool
    more_is_better: bool


def at_least(goal, value, least):
    return Target(goal, value, value >= least, more_is_better=True)


def at_most(goal, value, most):
    return Target(goal, value, value <= most, more_is_better=False)


@dataclass
class Row:
    """`cells` go by their column's heading, which names the unit. A cell is a text, a number, or
    the list of raw samples, which is stored whole and shown as its median.

    `leads` say, by peer, how many times better reknit did. They are plotted, and one below 1 marks
    the row as lost.
    """

    case: str
    cells: dict
    leads: dict = field(default_factory=dict)
    targets: list = field(default_factory=list)


@dataclass
class Table:
    """`note` is Markdown, and stands below the table. One with no rows says there why."""

    title: str
    rows: list
    note: str = ""


def ratio(samples, other_samples):
    return statistics.median(samples) / statistics.median(other_samples)
