"""A chart of our times beside maggma's."""


def draw(rows, path):
    """One pair of bars for each (workload, our seconds, maggma's seconds)."""
    from matplotlib.figure import Figure

    workloads, ours, theirs = zip(*rows, strict=True)
    figure = Figure(figsize=(7.5, 0.9 + 0.6 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for offset, seconds, name, colour in [
        (-0.2, ours, "prefect-builders", "#1f6feb"),
        (0.2, theirs, "maggma", "#adb5bd"),
    ]:
        places = [n + offset for n in range(len(rows))]
        bars = axes.barh(places, seconds, height=0.38, label=name, color=colour)
        axes.bar_label(bars, fmt="%.1f s", padding=3)
    axes.set_yticks(range(len(rows)), workloads)
    axes.set_xticks([])
    axes.set_title("Seconds for the whole process, on 2 cores and a standalone server", loc="right")
    axes.invert_yaxis()
    axes.margins(x=0.12)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
    axes.legend(frameon=False, loc="center right")
    figure.savefig(path, dpi=110)
