"""Draw the step times that `mfsdp-fsdp2 bench --json` printed: plot_speed.py JSON_FILE SVG_FILE."""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt

ENGINES = {
    "zero3": ("DeepSpeed ZeRO-3 on gloo", "#8c8c8c"),
    "fsdp2": ("FSDP2 on gloo", "#8c8c8c"),
    "attach": ("FSDP2 on shm", "#8c8c8c"),
    "ddp": ("DDP on gloo", "#8c8c8c"),
    "mfsdp": ("mfsdp on shm", "#1f6fb4"),
    "floor": ("No communication", "#d0d0d0"),
}


def main(results: str, picture: str) -> None:
    comparisons = json.loads(Path(results).read_text("utf-8"))["workloads"]
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "mfsdp"})
    figure, panels = plt.subplots(
        1, len(comparisons), figsize=(9, 2.6), sharey=True, squeeze=False, layout="constrained"
    )
    labels, colors = zip(*ENGINES.values(), strict=True)
    for panel, comparison in zip(panels[0], comparisons, strict=True):
        times = {row["engine"]: row["step_ms"] for row in comparison["engines"]}
        if missing := ENGINES.keys() - times.keys():
            sys.exit(
                f"{results} lacks {', '.join(sorted(missing))}. Use `./nox -s bench -- --json`."
            )
        bars = panel.barh(labels, [times[engine] for engine in ENGINES], color=colors)
        panel.bar_label(bars, fmt="{:,.0f}", padding=3)
        panel.set(
            title=comparison["workload"]["name"], xticks=[], xlim=(0, 1.25 * max(times.values()))
        )
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    panels[0][0].invert_yaxis()
    figure.supxlabel("Milliseconds per step on two CPU ranks; shorter is better", fontsize="medium")
    figure.savefig(picture, metadata={"Date": None})


if __name__ == "__main__":
    main(*sys.argv[1:])
