"""Draws docs/speed.png from the speed table of docs/benchmarks.md: `python -m benchmarks.plot`."""

import re
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from sweep.analyses.style import RC, look

_DOCS = Path(__file__).parents[1] / "docs"
_ROW = r"^\| (\w+) \| (\w+) \| (\d+) \| [\d,]+ \| [^|]+ \| ([\d.]+) \(([\d.]+) to ([\d.]+)\)"

if __name__ == "__main__":
    rows = [row for row in re.findall(_ROW, (_DOCS / "benchmarks.md").read_text(), re.MULTILINE) if row[2] != "1"]
    models, attacks = (list(dict.fromkeys(row[column] for row in rows)) for column in (0, 1))
    with matplotlib.rc_context(RC):
        figure, handles = Figure(figsize=(8, 3.6), layout="constrained"), {}
        axes = figure.subplots()
        for model, attack, _, *numbers in rows:
            median, low, high = map(float, numbers)
            beside = [row[0] for row in rows if row[1] == attack]
            place = attacks.index(attack) + 0.18 * (beside.index(model) - (len(beside) - 1) / 2)
            style = look(models.index(model)) | {"linestyle": "none", "markersize": 5, "elinewidth": 1}
            handles[model] = axes.errorbar(place, median, [[median - low], [high - median]], **style)
        axes.axhline(1, color="black", linewidth=0.8)
        axes.set(yscale="log", ylabel="Speed against the fastest peer")
        axes.set_xticks(range(len(attacks)), attacks, rotation=30, ha="right", rotation_mode="anchor")
        axes.set_yticks([1, 2, 4, 8, 16], ["1×", "2×", "4×", "8×", "16×"])
        axes.minorticks_off()
        axes.grid(False, axis="x")
        figure.legend(list(handles.values()), list(handles), loc="outside lower center", ncols=len(handles))
        figure.savefig(_DOCS / "speed.png")
