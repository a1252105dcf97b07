"""Formats the measured figures with their targets."""

import math
from typing import Any


def format_table(figures: dict[str, dict[str, Any]]) -> str:
    """A missing figure is NaN, which propagates to every ratio that depends on it."""
    lines = ["| Row | Measured | Target | Result |", "|---|---|---|---|"]

    def get_figure(group: str, name: str) -> float:
        return float(figures.get(group, {}).get(name, math.nan))

    def get_bandwidth_share(case: str) -> float:
        return get_figure(case, "decode") * get_figure(case, "step_bytes") / get_figure("peer", "bandwidth")

    def add_rate(title: str, rate: float, ratio: float, template: str, minimum: float | None) -> None:
        measured = "" if math.isnan(rate) else f"{rate:,.0f} tokens/s"
        measured += "" if math.isnan(ratio) else f", {template.format(ratio)}"
        if minimum is None:
            target, result = "none", "not measured" if math.isnan(rate) else ""
        else:
            target = template.split()[0].format(minimum)
            result = "not measured" if math.isnan(ratio) else "met" if ratio >= minimum else "missed"
        lines.append(f"| {title} | {measured} | {target} | {result} |")

    def add_comparison(title: str, case: str, name: str, baseline: float, suffix: str, minimum: float) -> None:
        rate = get_figure(case, name)
        add_rate(title, rate, rate / baseline, f"{{:.2f}}x {suffix}", minimum)

    def add_share(title: str, case: str, minimum: float | None) -> None:
        add_rate(title, get_figure(case, "decode"), get_bandwidth_share(case), "{:.1%} of bandwidth", minimum)

    peer_decode, peer_prefill = get_figure("peer", "decode"), get_figure("peer", "prefill")
    greedy = get_figure("7b:bf16", "decode")
    add_share("7B decode, bf16", "7b:bf16", 0.8)
    add_comparison("7B decode, bf16", "7b:bf16", "decode", peer_decode, "the peer", 1)
    add_comparison("7B decode, int8", "7b:int8", "decode", peer_decode, "the peer's bf16", 1.6)
    add_comparison("7B decode, int4", "7b:int4", "decode", peer_decode, "the peer's bf16", 2.3)
    add_comparison("7B decode, 32 streams, short prompts", "7b:bf16", "decode_streams", greedy, "one stream", 24)
    add_comparison("7B decode, top-p and penalty", "7b:bf16", "decode_top_p", greedy, "greedy", 0.95)
    add_comparison("7B prefill of 2,048", "7b:bf16", "prefill", peer_prefill, "the peer", 0.9)
    add_comparison("7B prefill of 16,384", "7b:bf16", "prefill_long", peer_prefill, "the peer at 2,048", 0.75)
    hybrid, transformers_prefill = "Qwen3.6-27B, 16 of 64 layers", get_figure("peer", "hybrid_prefill")
    add_share(f"{hybrid}, decode", "hybrid:bf16", 0.7)
    add_comparison(f"{hybrid}, prefill", "hybrid:bf16", "prefill", transformers_prefill, "transformers", 1)
    add_share("Qwen3-30B-A3B, 8 of 48 layers, decode", "moe:bf16", None)
    add_rate("Qwen3-30B-A3B, 8 of 48 layers, prefill", get_figure("moe:bf16", "prefill"), math.nan, "", None)
    for precision in ("bf16", "int4"):
        first, second = (get_figure(f"7b:{precision}", name) for name in ("first_start", "second_start"))
        measured = "" if math.isnan(second) else f"{second:.1f} s (first start {first:.1f} s)"
        result = "not measured" if math.isnan(second) else "met" if second <= 10 else "missed"
        lines.append(f"| 7B second start to first token, {precision} | {measured} | 10 s | {result} |")
    return "\n".join(lines)
