"""Draw the demo's loss for each of its quantization and optimizer options.

python examples/plot_losses.py docs/losses.svg
"""

import re
import subprocess
import sys
from pathlib import Path

from matplotlib import pyplot

STEPS = 60
RUNS = {
    "baseline (AdamW)": ("-", []),
    "MXFP8 gathering": ("--", ["--quantize", "mxfp8"]),
    "8-bit AdamW": (":", ["--optimizer", "adamw8bit"]),
    "Muon": ("-", ["--optimizer", "muon"]),
}


def losses(flags: list[str]) -> dict[int, float]:
    train = Path(__file__).with_name("train.py")
    command = [sys.executable, str(train), "--steps", str(STEPS), "--sample", "1", *flags]
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    return {int(n): float(loss) for n, loss in re.findall(r"step +(\d+)/\d+ +loss (\S+)", output)}


def main(destination: str) -> None:
    pyplot.rcParams["svg.fonttype"] = "none"
    figure, axes = pyplot.subplots(figsize=(6.4, 3.4), layout="constrained")
    for name, (style, flags) in RUNS.items():
        curve = losses(flags)
        axes.plot(list(curve), list(curve.values()), style, label=f"{name}: {curve[STEPS]:.3f}")
    axes.set(xlabel="step", ylabel="training loss")
    axes.legend(title=f"loss at step {STEPS}")
    figure.savefig(destination, metadata={"Date": None})


if __name__ == "__main__":
    main(*sys.argv[1:])
