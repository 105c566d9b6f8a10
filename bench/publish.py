"""Puts a run's figures and plots into docs/performance.md.

The page asks for them with `<!-- make bench-docs: NAMES -->`, and the text up to the next
`<!-- end -->` is replaced. NAMES are sections of the benchmark, which make one table together; or
the name of a plot; or `setup`, for the machine and the number of repeats.
"""

import re
from pathlib import Path
from typing import Any

from bench.figures import Figure, markdown_table
from bench.rig import Curve
from bench.servers import Failure

BLOCK = re.compile(r"(<!-- make bench-docs: ([-\w ]+) -->).*?(<!-- end -->)", re.DOTALL)
COLOURS = ("#1b6ca8", "#d9730d", "#3c8d53", "#8a4fa3")


def _size_label(size: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if size < 1024:
            break
        size /= 1024
    return f"{size:g} {unit}"


def _draw(name: str, curves: dict[str, Curve], path: Path) -> None:
    # Imported here, so that measuring does not need matplotlib.
    import matplotlib
    from matplotlib.figure import Figure as Canvas
    from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

    canvas = Canvas(figsize=(7.2, 3.8), layout="constrained")
    axes = canvas.subplots()
    for (label, points), colour in zip(curves.items(), COLOURS):
        axes.plot(*zip(*sorted(points)), marker="o", markersize=4, color=colour, label=label)
    if name == "latency":
        axes.set(title="Latency against load: shared memory, one worker, 95% GET", yscale="log",
                 xlabel="million operations a second", ylabel="microseconds from when due")
        axes.set_xlim(left=0)
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 3)))
        axes.yaxis.set_minor_formatter(NullFormatter())
        axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,g}"))
    else:
        sizes = [size for size, _ in next(iter(curves.values()))]
        axes.set_xscale("log", base=2)
        axes.set(title="Bandwidth against value size: one worker, one client thread",
                 xlabel="value size", ylabel="GB/s of values")
        axes.set_xticks(sizes, [_size_label(size) for size in sizes], fontsize=8)
        axes.set_ylim(bottom=0)
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, ncol=len(curves), loc="upper center", bbox_to_anchor=(0.5, -0.16),
                columnspacing=1, fontsize=9)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "kvd"}):
        canvas.savefig(path, metadata={"Date": None})


def _content(results: dict[str, Any], names: str) -> str:
    if names == "setup":
        return str(results["setup"])
    if names in results["curves"]:
        return f"![A plot of {names}]({names}.svg)"

    rows = []
    for name in names.split():
        figures = [Figure.from_json(each) for each in results["figures"] if each["section"] == name]
        if not figures or not all(figure.samples for figure in figures):
            raise Failure(f"the page needs {name}, which the last run did not measure in full; "
                          "run make bench again, with all that the page needs")
        rows += figures
    return markdown_table(rows)


def publish(results: dict[str, Any], page: Path) -> None:
    """Changes nothing unless the run has everything, so that the page never mixes two runs."""
    text = BLOCK.sub(lambda block: f"{block[1]}\n\n{_content(results, block[2])}\n\n{block[3]}",
                     page.read_text())
    for name, curves in results["curves"].items():
        _draw(name, curves, page.with_name(f"{name}.svg"))
    page.write_text(text)
