"""Rewrites one benchmark's block and plot in a Markdown page, and leaves the text around it alone."""

import os
import platform
import re
from datetime import date
from pathlib import Path

from report import Report, Table, Target, markdown

SUMMARY = "summary"
BLOCK = r"<!-- begin {0} -->\n(.*?)<!-- end {0} -->\n"


def write(page: Path, name: str, report: Report, how: str) -> None:
    parts = [markdown(report.tables)]
    if report.plots:
        draw(report, page.parent / f"plots/{name}.svg")
        parts.append(f"![{'; '.join(report.plots)}](plots/{name}.svg)\n")
    if report.details:
        parts.append(f"<details><summary>Every figure</summary>\n\n{markdown(report.details)}\n</details>\n")
    targets = len(report.targets())
    verdict = f" Targets met: {targets - len(report.missed())} of {targets}." if targets else ""
    parts.append(f"{how}, on {machine()}, {date.today()}.{verdict}\n")
    text = replace(
        page.read_text() if page.exists() else replace("# Performance\n", SUMMARY, ""), name, "\n".join(parts)
    )
    page.write_text(replace(text, SUMMARY, summary(text)))


def replace(text: str, name: str, content: str) -> str:
    """A page that lacks the block gets it at its end."""
    block = f"<!-- begin {name} -->\n\n{content}\n<!-- end {name} -->\n"
    text, count = re.subn(BLOCK.format(name), lambda _: block, text, flags=re.DOTALL)
    return text if count else f"{text}\n## {name}\n\n{block}"


def summary(text: str) -> str:
    lines = ["| benchmark | targets met |\n| --- | --- |\n"]
    for name, block in re.findall(r"<!-- begin (\S+) -->\n(.*?)<!-- end ", text, re.DOTALL):
        if found := re.search(r"Targets met: (\d+) of (\d+)", block):
            heading = re.findall(r"^#+ (.*)", text[: text.index(f"<!-- begin {name} ")], re.MULTILINE)[-1]
            anchor = re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")
            met = f"{found[1]} of {found[2]}"
            lines.append(f"| [`{name}`](#{anchor}) | {met if found[1] == found[2] else f'**{met}** ✗'} |\n")
    return "".join(lines)


def machine() -> str:
    cpu = Path("/proc/cpuinfo").read_text()
    model = re.search(r"model name\s*: (.*)", cpu)
    # The width of its vectors sets the rate of the checksums.
    name = (model[1] if model else platform.machine()) + ", AVX-512" * ("avx512vl" in cpu)
    kernel = ".".join(platform.release().split(".")[:2])
    return f"{len(os.sched_getaffinity(0))} cores ({name}), Linux {kernel}"


def draw(report: Report, path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    # Text stays text, and equal figures give an equal file.
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9})
    figure = Figure(figsize=(10, 2.8 * len(report.plots)), layout="constrained")
    everyone = list(dict.fromkeys(name for names in report.plots.values() for name in names))
    for at, (title, names) in enumerate(report.plots.items(), 1):
        table: Table = {name: report.tables[title][name] for name in names}
        columns = list(dict.fromkeys(column for values in table.values() for column in values))
        axes, width = figure.add_subplot(len(report.plots), 1, at), 0.8 / len(table)
        for row, (name, values) in enumerate(table.items()):
            places = [columns.index(column) for column in values]
            heights = [value.value if isinstance(value, Target) else value for value in values.values()]
            color = f"C{everyone.index(name)}"
            if report.plots_lines:
                axes.plot(places, heights, label=name, color=color)
            else:
                axes.bar(
                    [place - 0.4 + row * width for place in places],
                    heights,
                    width,
                    align="edge",
                    label=name,
                    color=color,
                )
        axes.set(title=title, xticks=range(len(columns)), xticklabels=columns, ylim=(0, None))
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
    path.parent.mkdir(exist_ok=True)
    figure.savefig(path, metadata={"Date": None, "Creator": None})
