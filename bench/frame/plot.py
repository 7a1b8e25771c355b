"""Draws every row's lead over each peer. The picture has its own background, for dark pages."""

import itertools

import matplotlib.pyplot as plt
from matplotlib.ticker import LogLocator, NullLocator

# Okabe and Ito's colours, with shapes, so that no reader depends on hue.
COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000"]
SHAPES = "oDs^vPX*"
LINE_INCHES = 0.19
STYLE = {"font.size": 9, "svg.hashsalt": "reknit", "svg.fonttype": "none"}


def lines_of(suites):
    """Yields a label and its leads. A table's title has none."""
    for suite in suites.values():
        for table in suite["tables"]:
            if rows := [row for row in table["rows"] if row["leads"]]:
                yield table["title"], {}
                yield from ((row["case"], row["leads"]) for row in rows)


def draw_frame(axes, lines):
    values = [lead for _, leads in lines for lead in leads.values() if lead > 0]
    least, most = min([0.5, *values]) / 1.5, max([2, *values]) * 1.5
    axes.set(xscale="log", xlim=(least, most), ylim=(len(lines), -1))
    axes.set_xlabel("How many times better reknit does than the peer. In the shaded part it loses.")
    axes.axvspan(least, 1, color="#fbe9e7", linewidth=0)
    axes.axvline(1, color="#555555", linewidth=1)
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if most / least < 1e4 else (1,)))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.xaxis.set_major_formatter("{x:g}")
    axes.tick_params(length=0, labeltop=True)
    axes.grid(color="#dddddd", linewidth=0.5)
    axes.spines[:].set_visible(False)
    axes.set_yticks(range(len(lines)), [label.replace("`", "") for label, _ in lines])
    for label, (_, leads) in zip(axes.get_yticklabels(), lines, strict=True):
        label.set_fontweight("normal" if leads else "bold")


def plot(suites, path):
    lines = list(lines_of(suites))
    peers = dict.fromkeys(peer for _, leads in lines for peer in leads)
    with plt.rc_context(STYLE):
        size = (9.5, 1.3 + LINE_INCHES * len(lines))
        figure, axes = plt.subplots(figsize=size, layout="constrained")
        draw_frame(axes, lines)
        for peer, colour, shape in zip(peers, itertools.cycle(COLOURS), itertools.cycle(SHAPES)):
            points = [(leads[peer], y) for y, (_, leads) in enumerate(lines) if peer in leads]
            axes.plot(*zip(*points, strict=True), shape, color=colour, markersize=5, label=peer)
        if peers:
            figure.legend(loc="outside upper center", ncols=4, frameon=False)
        figure.savefig(path, facecolor="white", metadata={"Date": None})
        plt.close(figure)
