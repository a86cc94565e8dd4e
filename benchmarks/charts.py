"""The pictures in the docs."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from matplotlib.figure import Figure

_BLUE, _ORANGE, _GREY = "#2f6fb7", "#d9822b", "#777777"


def draw_ratios(ratios: Mapping[str, float], path: Path) -> None:
    figure = Figure((7, 1 + 0.28 * len(ratios)), layout="constrained")
    axes = figure.subplots()
    colours = [_BLUE if ratio >= 1 else _ORANGE for ratio in ratios.values()]
    axes.bar_label(axes.barh([*ratios], [*ratios.values()], color=colours), fmt="%.2f×", padding=3)
    axes.axvline(1, color=_GREY, linestyle="--", linewidth=1)
    axes.set_xlabel("Tokenray over HTTP, as a multiple of the faster peer")
    axes.invert_yaxis()
    axes.margins(x=0.1, y=0.02)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=100)


def draw_scaling(samples: Sequence[Sequence[float]], path: Path) -> None:
    """A sample is seconds, jobs queued, jobs running, replicas wanted and replicas ready."""
    seconds, queued, running, wanted, ready = zip(*samples, strict=True)
    figure = Figure((7, 3.6), layout="constrained")
    jobs, replicas = figure.subplots(2, sharex=True, height_ratios=(3, 2))
    jobs.stackplot(seconds, running, queued, labels=("running", "queued"), colors=(_BLUE, _ORANGE))
    jobs.set_ylabel("requests")
    replicas.step(seconds, wanted, "--", where="post", color=_GREY, label="wanted")
    replicas.step(seconds, ready, where="post", color=_BLUE, label="ready")
    replicas.set(xlabel="seconds", ylabel="replicas", yticks=range(int(max(wanted)) + 1))
    for axes in (jobs, replicas):
        axes.legend(frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=100)
