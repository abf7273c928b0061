"""Strength on the transfer protocol: ResNet-18 against four victims, on the NIPS 2017 images at 224 px.

Rows 1-800 train. Generators are scored on rows 801-1000 and attacks on rows 801-900. Each result replaces
its line in results/transfer.csv, from which the table and the chart are drawn.
"""

import csv
import re
import resource
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
from common import (
    PAPER_SOURCES,
    PICTURES,
    SURROGATE,
    VICTIMS,
    markdown,
    nips_rows,
    parser,
    percents,
    progress,
    save_chart,
    trained,
    write_csv,
)

import advmint
from advmint.attacks.recipes import SOURCES

RESULTS = Path(__file__).parent / "results" / "transfer.csv"
HEAD = [
    "Kind",
    "Method",
    "Training passes",
    "Passes per image",
    "ResNet-50",
    "Inception-v4",
    "IncRes-v2",
    "ViT-B",
    "Mean",
]

GENERATORS: dict[str, dict[str, Any]] = {
    **{f"default, seed {seed}": {"seed": seed} for seed in range(3)},
    "default, 30,000 passes": {"passes": 30_000},
    "default, 8/255, 40,000 passes": {"eps": "8/255", "passes": 40_000},
    "universal": {"method": "universal"},
    "ge-advgan, 400 updates": {"method": "ge-advgan", "updates": 400},
    "advgan, 400 updates": {"method": "advgan", "updates": 400},
    "advgan, 300 updates": {"method": "advgan", "updates": 300},
    **{
        f"{name}, 300 updates": {"method": "ge-advgan", "source": name, "updates": 300}
        for name in PAPER_SOURCES
    },
}
ATTACKS = [
    "noise",
    "strongest,steps=25",
    "sia,operations=7",
    "bsr,blocks=3,angle=0.4189,by_strip=true",
    *SOURCES,
]


def measure(name: str, data: Path, out: Path, tuning: bool) -> list[Any]:
    first, attack = 601 if tuning else 801, name
    if name in GENERATORS:
        folder = out / "generators" / re.sub(r"\W+", "-", name)
        attack = str(trained(folder, SURROGATE, nips_rows(data, 1, first - 1), size=224, **GENERATORS[name]))
        print(
            f"Peak memory so far: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6:.2f} GB",
            flush=True,
        )
    count = 200 if name in GENERATORS else 100
    table = advmint.run_comparison(
        nips_rows(data, first, first + count - 1),
        [attack],
        VICTIMS,
        out / f"scores-{count}",
        surrogates=SURROGATE,
        size=224,
        progress=progress,
    )
    [row] = table.rows
    kind = "generator" if name in GENERATORS else "attack"
    return [kind, name, row["training_passes"] or 0, round(row["passes"]), *percents(table, row, "fooled")]


def stored() -> dict[str, list[Any]]:
    lines = list(csv.reader(RESULTS.read_text("utf-8").splitlines()))[1:] if RESULTS.exists() else []
    return {line[1]: [*line[:2], *map(int, line[2:4]), *map(float, line[4:])] for line in lines}


def draw(rows: list[list[Any]]) -> None:
    plt.rcParams["font.size"] = 9
    kinds = {"generator": (2, "training passes"), "attack": (3, "passes per image")}
    parts = [sorted((row for row in rows if row[0] == kind), key=lambda row: row[-1]) for kind in kinds]
    heights = [len(part) + 1 for part in parts]
    figure, panels = plt.subplots(
        2, figsize=(7.5, 1.2 + 0.21 * sum(heights)), height_ratios=heights, sharex=True, layout="constrained"
    )
    for panel, part, (kind, (column, cost)) in zip(panels, parts, kinds.items(), strict=True):
        colours = [
            "#b3261e" if row[1].startswith(("default", "universal", "strongest")) else "#7d8ca3"
            for row in part
        ]
        bars = panel.barh([row[1] for row in part], [row[-1] for row in part], color=colours)
        panel.bar_label(bars, [f"{row[-1]:.0f}%  ({row[column]:,})" for row in part], padding=3)
        panel.set(title=f"{kind.capitalize()}s ({cost})", xlim=(0, 118), xticks=range(0, 101, 20))
        panel.spines[["top", "right"]].set_visible(False)
    panels[-1].set_xlabel("Mean fooled over four victims, %")
    save_chart(figure, PICTURES / "transfer.svg")


def main() -> None:
    arguments = parser(__doc__, "the NIPS 2017 folder")
    arguments.add_argument(
        "--only", nargs="*", metavar="METHOD", help="run these rows, whether or not they have a result"
    )
    arguments.add_argument(
        "--tuning", action="store_true", help="score rows 601-800, train on 1-600, and store nothing"
    )
    given = arguments.parse_args()
    rows = {} if given.tuning else stored()
    everything = [*GENERATORS, *ATTACKS]
    for name in [name for name in everything if name not in rows] if given.only is None else given.only:
        rows[name] = measure(
            name, given.data, given.out / ("tuning" if given.tuning else "transfer"), given.tuning
        )
        print(markdown(HEAD, [rows[name]]), flush=True)
        if not given.tuning:
            rows = stored() | {name: rows[name]}  # Another process may have added rows meanwhile.
            write_csv(RESULTS, HEAD, list(rows.values()))
    print(markdown(HEAD, sorted(rows.values(), key=lambda row: (row[0] == "attack", -row[-1]))))
    print("Not run:", "; ".join(name for name in everything if name not in rows) or "nothing")
    if not given.tuning:
        draw(list(rows.values()))


if __name__ == "__main__":
    main()
