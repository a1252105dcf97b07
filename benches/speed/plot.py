"""The timed rows as a chart, with a transparent background and colors that are legible on light and dark pages."""

from pathlib import Path

import matplotlib.pyplot as plt
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from models import NAMES
from peer import GGUF_TYPES

from speed.results import Results
from speed.targets import TARGETS, Verdict, evaluate_results

FOREGROUND = "#7a828c"
BARS = {
    Verdict.MET: ("#3987e5", "target met"),
    Verdict.NEAR_LIMIT: ("#2aa889", "near the machine's limit"),
    Verdict.MISSED: ("#e0762f", "short"),
}
STYLE = {
    "font.size": 9,
    "font.sans-serif": ["DejaVu Sans", "Helvetica", "Arial"],
    "svg.fonttype": "none",
    # The same results then give the same file.
    "svg.hashsalt": "performance",
    **{f"axes.spines.{side}": False for side in ("top", "right", "left")},
    **dict.fromkeys(["text.color", "axes.edgecolor", "xtick.color", "ytick.color"], FOREGROUND),
}


def draw_plot(results: Results, file: Path) -> None:
    """Draws nothing if no row was timed. The file's suffix chooses the format."""
    evaluations = evaluate_results(results)
    if not evaluations:
        return
    measured = {(evaluation.result.row, evaluation.result.precision) for evaluation in evaluations}
    lines = [(row, precision) for row in TARGETS for precision in GGUF_TYPES if (row, precision) in measured]
    models = [model for model in NAMES if any(evaluation.result.model == model for evaluation in evaluations)]
    bounds = [ratio for evaluation in evaluations for ratio in (*evaluation.ratios, evaluation.target.ratio, 1)]

    plt.style.use(STYLE)
    size = (9, 1.3 + 0.24 * len(lines))
    figure, panels = plt.subplots(1, len(models), figsize=size, sharey=True, squeeze=False, layout="constrained")
    for model, panel in zip(models, panels[0], strict=True):
        panel.set_title(NAMES[model], fontsize=10)
        panel.set_xscale("log")
        ticks = [0.01, 0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 50, 100]
        panel.set_xticks(ticks, [f"{tick:g}×" for tick in ticks])
        panel.minorticks_off()
        panel.set_xlim(min(bounds) / 1.15, max(bounds) * 2.5)
        panel.tick_params(left=False)
        panel.axvline(1, color=FOREGROUND, linewidth=0.6)
        for evaluation in (evaluation for evaluation in evaluations if evaluation.result.model == model):
            y = lines.index((evaluation.result.row, evaluation.result.precision))
            low, high, target = min(evaluation.ratios), max(evaluation.ratios), evaluation.target.ratio
            panel.barh(y, evaluation.ratio - 1, left=1, height=0.56, color=BARS[evaluation.verdict][0])
            panel.plot([low, high], [y, y], color=FOREGROUND, linewidth=1.2)
            panel.plot([target, target], [y - 0.45, y + 0.45], color=FOREGROUND, linewidth=2, solid_capstyle="butt")
            panel.text(max(high, target, 1) * 1.07, y, f"{evaluation.ratio:.2f}", va="center")

    labels = [f"{TARGETS[row].workload} at {precision}, beside {TARGETS[row].baseline}" for row, precision in lines]
    panels[0][0].set_yticks(range(len(lines)), labels)
    panels[0][0].set_ylim(len(lines) - 0.4, -0.6)
    legend_handles = [
        *(Patch(color=color, label=label) for color, label in BARS.values()),
        Line2D([], [], color=FOREGROUND, marker="|", markersize=10, markeredgewidth=2, linestyle="", label="target"),
        Line2D([], [], color=FOREGROUND, linewidth=1.2, label="range of the rounds"),
    ]
    figure.legend(handles=legend_handles, loc="outside lower center", ncols=len(legend_handles), frameon=False)
    figure.suptitle(f"Times as fast, on {results.threads} threads of {results.processor}", fontsize=10)
    figure.savefig(file, transparent=True, metadata={"Date": None})
