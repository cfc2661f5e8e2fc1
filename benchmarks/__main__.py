import argparse
import importlib
import os
from pathlib import Path

USUAL = ("speed", "strength", "precision", "mixed", "start_up", "defenses", "probes", "training")
OTHERS = (
    "ensembles",
    "transfer",
    "random_defenses",
    "published",
    "memory",
    "report",
    "driver",
    "scale",
    "fleet",
    "device",
    "launches",
)

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description="Prints each part as a Markdown table.")
    parser.add_argument("part", nargs="?", choices=USUAL + OTHERS, help=f"by default {', '.join(USUAL)}")
    parser.add_argument("--only", default="", help='cases whose "model attack" holds this text')
    parser.add_argument("--out", type=Path, default=os.devnull, help="also write each row to this file, as it comes")
    arguments = parser.parse_args()
    with arguments.out.open("w", buffering=1) as file:

        def write(line: str) -> None:
            print(line, flush=True)
            print(line, file=file)

        for name in [arguments.part] if arguments.part else USUAL:
            part = importlib.import_module(f"benchmarks.{name}")
            write(f"\n| {' | '.join(part.HEADER)} |\n{'|---' * len(part.HEADER)}|")
            for row in part.measure(arguments.only):
                write(f"| {' | '.join(map(str, row))} |")
