"""What the page of a sweep shows of successive halving. The settings come with the best first."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from statistics import fmean

from matplotlib.axes import Axes

from lockstep.report.canvas import GREY, PALETTE, WIDE, Legend, chart, in_percent, logarithmic_if_wide
from lockstep.report.numerals import fraction
from lockstep.report.ranking import Setting

_COLOURED = 5
_MOST_LINES = 500


def at_a_common_rung(settings: Sequence[Setting]) -> tuple[float | None, list[Setting]]:
    """The rung that most jobs have, and the settings with their values there. Their last ones do not compare."""
    jobs = Counter(share for setting in settings for entry in setting.entries for share in entry.rungs)
    share = max(jobs, key=jobs.__getitem__, default=0)
    then = [Setting(s.point, [replace(entry, value=entry.rungs.get(share)) for entry in s.entries]) for s in settings]
    return share or None, [setting for setting in then if setting.values]


@chart(*WIDE)
def rungs_chart(
    axes: Axes, settings: Sequence[Setting], decisive: str, name: Callable[[Mapping[str, str]], str]
) -> Legend:
    lines = list(map(_means, settings[:_MOST_LINES]))
    shares = sorted({share for line in lines for share in line})
    for rank, line in reversed(list(enumerate(lines))):
        colour, width = (PALETTE[rank], 1.8) if rank < _COLOURED else (GREY, 0.8)
        axes.plot(list(map(shares.index, line)), list(line.values()), "o-", color=colour, lw=width, markevery=[-1])
    counts = [sum(share in line for line in lines) for share in shares]
    ticks = [f"{fraction(share) if share < 1 else 'end'} ({n})" for share, n in zip(shares, counts, strict=True)]
    axes.set_xticks(range(len(shares)), ticks)
    axes.set_xlabel("share of the length (settings)")
    axes.set_ylabel(decisive.replace("/", " "))
    if decisive.endswith("accuracy"):
        in_percent(axes.yaxis)
    else:
        logarithmic_if_wide(axes, "y", [value for line in lines for value in line.values()])
    return [(name(setting.point), colour) for setting, colour in zip(settings, PALETTE[:_COLOURED], strict=False)]


def _means(setting: Setting) -> dict[float, float]:
    """Over its seeds, by share of the length."""
    jobs = [entry.rungs | {entry.length_share: entry.value} for entry in setting.entries if entry.value is not None]
    shares = sorted({share for job in jobs for share in job})
    return {share: fmean(job[share] for job in jobs if share in job) for share in shares}
