"""Tables and a chart from the saved results of one run."""

import statistics
from pathlib import Path
from typing import Any

from tabulate import tabulate

from benchmarks.workloads import SETS

Record = dict[str, Any]

LABELS = {
    "default": "jaxrnn",
    "cudnn": "cuDNN",
    "torch": "PyTorch",
    "flax": "Flax",
    "experimental": "jax.experimental.rnn",
    "highest": 'float32 at "highest"',
}
GROUPS = {"lstm": "LSTM", "outlying": "Outlying", "gru": "GRU"}  # each has its own means


def label(name: str) -> str:
    return LABELS.get(name, name)


class Section:
    """The records of one dtype and pass. Ratios are against the first variant of ours."""

    def __init__(self, run: Record, dtype: str, pass_: str) -> None:
        self.dtype, self.pass_ = dtype, pass_
        self.ours, *self.variants = run["variants"]
        self.groups = {
            w["name"]: "outlying" if w["name"] in SETS["outlying"] else w["cell"]
            for w in run["workloads"]
            if not w["members"]
        }
        chosen = [r for r in run["results"] if (r["dtype"], r["pass"]) == (dtype, pass_)]
        self.records = {(r["workload"], r["name"]): r for r in chosen}
        self.workloads = list(dict.fromkeys(r["workload"] for r in chosen))
        ran = {r["name"] for r in chosen if r["status"] != "n/a"}
        self.peers = [peer for peer in run["peers"] if peer in ran]

    def figure(self, workload: str, name: str, field: str = "ms") -> Any:
        """None unless the result agreed with the reference. "best" is the fastest peer."""
        if name == "best":
            return min(filter(None, (self.figure(workload, p) for p in self.peers)), default=None)
        record = self.records.get((workload, name), {})
        return record.get(field) if record.get("status") == "ok" else None

    def ratio(self, workload: str, name: str) -> float | None:
        theirs, ours = self.figure(workload, name), self.figure(workload, self.ours)
        return theirs / ours if theirs and ours else None

    def mean(self, group: str, name: str) -> float | None:
        """The geometric mean over all workloads of a group; None if a ratio is missing."""
        ratios: list[Any] = [self.ratio(w, name) for w in self.within(group)]
        return statistics.geometric_mean(ratios) if ratios and all(ratios) else None

    def within(self, group: str) -> list[str]:
        return [w for w in self.workloads if self.groups.get(w) == group]

    @property
    def compared(self) -> list[str]:
        return self.variants + self.peers + ["best"] * (len(self.peers) > 1)

    def summary(self) -> Record:
        return {
            "dtype": self.dtype,
            "pass": self.pass_,
            "ratios": {w: {n: self.ratio(w, n) for n in self.compared} for w in self.workloads},
            "means": {g: {n: self.mean(g, n) for n in self.compared} for g in GROUPS},
        }

    def times(self, style: str) -> str:
        def text(workload: str, name: str) -> str:
            ms, ratio = self.figure(workload, name), self.ratio(workload, name)
            if name == "best":
                return times(ratio)
            if ms is None:
                return self.records.get((workload, name), {}).get("status", "")
            return digits(ms) + (f" ({times(ratio)})" if ratio and name != self.ours else "")

        rows = [
            [w, self.records.get((w, self.ours), {}).get("kernel", "")]
            + [text(w, name) for name in [self.ours, *self.compared]]
            for w in self.workloads
        ]
        for group, title in GROUPS.items():
            if (count := len(self.within(group))) > 1 and self.compared:
                means = [times(self.mean(group, name)) for name in self.compared]
                rows.append([f"{title}, mean of {count}", "", "", *means])
        names = ["best peer" if n == "best" else label(n) for n in [self.ours, *self.compared]]
        return table(rows, ["workload", "kernel", *names], style, left=2)

    def costs(self, style: str) -> str:
        columns = [
            (name, field, unit, scale)
            for field, unit, scale in (("peak_bytes", "MiB", 2**20), ("compile_seconds", "s", 1))
            for name in [self.ours, *self.peers]
            if any(self.figure(w, name, field) for w in self.workloads)
        ]
        rows = [
            [w] + [digits(self.figure(w, name, field), scale) for name, field, _, scale in columns]
            for w in self.workloads
        ]
        headers = [f"{label(name)}, {unit}" for name, _, unit, _ in columns]
        return table(rows, ["workload", *headers], style, left=1)


def sections(run: Record) -> list[Section]:
    every = [Section(run, dtype, pass_) for pass_ in run["passes"] for dtype in run["dtypes"]]
    return [section for section in every if section.workloads]


def digits(value: float | None, scale: float = 1) -> str:
    if value is None:
        return ""
    return f"{value / scale:.0f}" if value / scale >= 99.95 else f"{value / scale:#.3g}"


def times(ratio: float | None) -> str:
    return "" if ratio is None else f"{ratio:.2f}×"


def table(rows: list[list[str]], headers: list[str], style: str, left: int) -> str:
    align = ["left"] * left + ["right"] * (len(headers) - left)
    return tabulate(rows, headers, style, disable_numparse=True, colalign=align)


def describe(run: Record) -> str:
    machine = run["machine"]
    parts = [machine["device"], *(f"{k} {v}" for k, v in machine["versions"].items())]
    if machine["platform"] == "cpu":
        parts.insert(1, f"{machine['cores']} cores")
    if run["device_limits"]:
        parts.insert(1, f"held to the limits of {run['device_limits']}")
    return ", ".join(parts)


def tables(run: Record, style: str = "simple", costs: bool = False) -> str:
    """`style` is a format of `tabulate`: "simple" for a terminal, "pipe" for Markdown."""
    parts = [
        f"{describe(run)}: `{run['command']}`",
        "Milliseconds, and in brackets that time divided by jaxrnn's. Means are geometric.",
    ]
    for section in sections(run):
        title = f"{section.pass_.capitalize()}, {label(section.dtype)}"
        parts += [f"{title}:", section.times(style)]
        if costs and section.pass_ == run["passes"][0]:
            parts += [f"{title}, peak memory and compile time:", section.costs(style)]
    troubled: dict[str, list[str]] = {}
    for r in run["results"]:
        if "note" in r and r["status"] != "n/a":
            note = r["note"].splitlines()[0][:200]
            troubled.setdefault(f"{label(r['name'])}: {note}", []).append(_where(r))
    for note, places in troubled.items():
        more = f" and {len(places) - 1} more" if len(places) > 1 else ""
        parts.append(f"{note} ({places[0]}{more})")
    return "\n\n".join(parts)


def _where(record: Record) -> str:
    return f"{record['workload']} {record['dtype']} {record['pass']}"


def progress_line(record: Record) -> str:
    line = f"{_where(record):<28} {label(record['name']):<12}"
    if "ms" in record:
        line += f" {record['ms']:9.3f} ms  error {record['error']:.1e}  {record.get('kernel', '')}"
    return line if record["status"] == "ok" else f"{line}  {record['status']}: {record['note']}"


def profile_table(record: Record) -> str:
    title = f"{_where(record)} {label(record['name'])}"
    if "kernels" not in record:
        return f"{title}: {record['note']}"
    lines = [
        f"{k['us']:9.1f} {k['launches']:4.0f}×  {k['op'][:28]:<28} {k['kernel'][:80]}"
        for k in record["kernels"]
    ]
    total = sum(k["us"] for k in record["kernels"])
    return "\n".join([f"{title}: {total:.1f} µs in kernels", *lines])


def chart(run: Record, peer: str, path: Path) -> None:
    """Our speed as a multiple of the peer's: a panel per pass, a bar per workload and dtype."""
    from matplotlib.figure import Figure

    every = sections(run)
    names = [w["name"] for w in run["workloads"] if any(s.ratio(w["name"], peer) for s in every)]
    if not names:
        raise ValueError(f"this run has no ratios against {peer}; its peers are {run['peers']}.")
    figure = Figure(figsize=(9, 1.5 + 0.36 * len(names)), layout="constrained")
    panels = figure.subplots(1, len(run["passes"]), sharex=True, sharey=True, squeeze=False)[0]
    for axes, pass_ in zip(panels, run["passes"], strict=True):
        shown = [section for section in every if section.pass_ == pass_]
        for index, section in enumerate(shown):
            height = 0.8 / len(shown)
            ratios = [section.ratio(name, peer) for name in names]
            mean = section.mean("lstm", peer)
            bars = axes.barh(
                [row - 0.4 + height * (index + 0.5) for row in range(len(names))],
                [ratio or 0 for ratio in ratios],
                height,
                label=label(section.dtype) + (f": LSTM mean {mean:.1f}×" if mean else ""),
            )
            texts = [f"{r:.{1 if r >= 1 else 2}f}×" if r else "no result" for r in ratios]
            axes.bar_label(bars, texts, padding=2, fontsize=8)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.margins(x=0.1)
        axes.set(title=pass_.capitalize(), xlabel=f"speed, where {label(peer)} = 1")
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(loc="upper center", bbox_to_anchor=(0.5, 0), borderaxespad=4, frameon=False)
    panels[0].set_yticks(range(len(names)), names)
    panels[0].set_ylim(len(names) - 0.5, -0.5)
    figure.suptitle(f"jaxrnn against {label(peer)} on {run['machine']['device']}")
    figure.savefig(path, dpi=150, facecolor="white")
