"""The results as Markdown."""

from statistics import median

from models import NAMES

from speed.machine import MAX_BACKGROUND_CORES
from speed.results import Result, Results
from speed.targets import evaluate_results, find_results

MAX_INT8_LOSS = 0.005
# Limits relative to Q4_0's loss and size.
INT4_LOSS, INT4_BYTES = 0.5, 1.15


def format_table(header: list[str], rows: list[list[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows] if rows else []
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def format_ratios(ratios: list[float]) -> str:
    return f"**{median(ratios):.2f}** ({min(ratios):.2f}-{max(ratios):.2f})"


def format_bool(met: bool) -> str:
    return "yes" if met else "no"


def format_case(result: Result) -> list[str]:
    return [NAMES[result.model], result.precision]


def format_machine(results: Results) -> str:
    kernels = " and ".join(sorted({f"`{row.kernels}`" for row in results.rows}))
    rounds = " or ".join(map(str, sorted({len(evaluation.ratios) for evaluation in evaluate_results(results)})))
    limits = results.limits
    return (
        f"{results.processor}, {results.threads} threads, {kernels} kernels. Rounds: {rounds or 'none'}.\n"
        f"At best it reads {limits.read / 1e9:.1f} GB/s, and does {limits.bf16 / 1e9:.0f} billion multiplications a "
        f"second at bf16 and {limits.int8 / 1e9:.0f} billion at 8 bits.\n"
    )


def format_speeds(results: Results) -> str:
    rows = []
    for evaluation in evaluate_results(results):
        result, target, share = evaluation.result, evaluation.target, evaluation.limit_fraction
        setting = result.details.get("setting")
        rows.append(
            [
                target.workload,
                *format_case(result),
                f"{target.baseline}, {setting}" if setting else target.baseline,
                f"{median(result.ours):.1f} / {median(result.theirs):.1f} {target.unit}",
                format_ratios(evaluation.ratios),
                f"{target.ratio:g}",
                f"{share:.0%}" if share else "",
                evaluation.verdict.value,
            ]
        )
    header = ["Workload", "Model", "Precision", "Baseline", "MetaInfer / baseline", "Speedup", "Target", "Of the limit"]
    return format_table([*header, "Met"], rows)


def format_load_warning(results: Results) -> str:
    timed = (evaluation.result for evaluation in evaluate_results(results))
    names = [" ".join(result.key) for result in timed if result.other_work > MAX_BACKGROUND_CORES]
    return f"Other programs were running, so measure these again: {', '.join(names)}.\n" if names else ""


def format_speculation(results: Results) -> str:
    rows = []
    for result in find_results(results, "rewrite", "prose"):
        tokens, repeated, same = (result.details[name] for name in ("tokens", "repeated", "same_text"))
        rows.append([result.row, *format_case(result), str(tokens), f"{repeated:.0%}", format_bool(same)])
    return format_table(["Speculation", "Model", "Precision", "Tokens", "Repeated trigrams", "Same text"], rows)


def format_perplexities(results: Results) -> str:
    rows = []
    for result in find_results(results, "perplexity"):
        (ours,), (theirs,) = result.ours, result.theirs
        size, peer_size = result.details["weights_mib"], result.details["their_weights_mib"]
        verdict_cells = ["", "", ""]
        base = results.find("perplexity", result.model, "bf16")
        if base and base is not result:
            loss, peer_loss = ours / base.ours[0] - 1, theirs / base.theirs[0] - 1
            max_loss = MAX_INT8_LOSS if result.precision == "int8" else INT4_LOSS * peer_loss
            target, met = f"{max_loss:+.2%}", loss <= max_loss
            if result.precision == "int4":
                target, met = f"{target} in {INT4_BYTES} times the bytes", met and size <= INT4_BYTES * peer_size
            verdict_cells = [f"{loss:+.2%} / {peer_loss:+.2%}", target, format_bool(met)]
        sizes = f"{size:.1f} / {peer_size:.1f} ({size / peer_size:.2f})"
        rows.append([*format_case(result), f"{ours:.3f} / {theirs:.3f}", sizes, *verdict_cells])
    header = ["Model", "Precision", "Perplexity, ours / llama.cpp's", "Weights, MiB", "Above bf16", "Target", "Met"]
    return format_table(header, rows)


def format_memory(results: Results) -> str:
    rows = []
    for result in find_results(results, "decode"):
        peak, weights, cache = (result.details[name] for name in ("peak_rss_mib", "weights_mib", "peak_cache_mib"))
        if peak is not None:
            rows.append(
                [*format_case(result), *(f"{mib:.0f}" for mib in (peak, weights, cache, peak - weights - cache))]
            )
    return format_table(["Model", "Precision", "Peak, MiB", "Weights", "Cache in use", "Other"], rows)


def format_markdown(results: Results) -> str:
    parts = (format_machine, format_speeds, format_load_warning, format_speculation, format_perplexities, format_memory)
    return "\n".join(filter(None, (part(results) for part in parts)))
