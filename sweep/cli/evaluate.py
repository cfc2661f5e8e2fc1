"""The `sweep evaluate` command."""

import sys
from typing import Annotated, Any

import typer

from sweep.errors import InputError


def _option(metavar: str, help: str) -> Any:
    return typer.Option(metavar=metavar, help=help)


def evaluate(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A name from `sweep list`, or file.py:function.")],
    images: Annotated[str, typer.Argument(metavar="IMAGES", help="A folder, CSV, .npz, .parquet or CIFAR archive.")],
    eps: Annotated[
        list[str] | None, _option("X", "A bound; several give a curve. Default: 8/255, or 0.5 in L2.")
    ] = None,
    norm: Annotated[str, _option("linf|l2", "The norm of the bounds.")] = "linf",
    attack: Annotated[str, _option("NAME", "Any attack with a bound, such as autoattack.")] = "cascade",
    weights: Annotated[str | None, _option("FILE", "A checkpoint for the model.")] = None,
    arg: Annotated[list[str] | None, _option("KEY=VALUE", "An argument of the function, as in depth=28.")] = None,
    name: Annotated[str | None, _option("TEXT", "What to call the model, as among several checkpoints.")] = None,
    mean: Annotated[str | None, _option("R,G,B", "Subtracted from [0, 1] pixels before the model.")] = None,
    std: Annotated[str | None, _option("R,G,B", "Divides the result.")] = None,
    size: Annotated[str | None, _option("SIDE|H,W", "Default: a named model's own, or else the images'.")] = None,
    classes: Annotated[str | None, _option("FILE|folders", "The model's class names, where labels are names.")] = None,
    split: Annotated[str | None, _option("NAME", "Of CIFAR or of a Parquet folder.")] = None,
    count: Annotated[int | None, _option("N", "So many images, balanced by class. Default: all.")] = None,
    out: Annotated[str | None, _option("DIR", "For the store, job file and report. Default: runs/<model>.")] = None,
    workers: Annotated[int | None, _option("N", "Default: one per GPU, or per core. 0 works without Ray.")] = None,
    device: Annotated[str | None, _option("gpu|cpu", "Default: GPUs, if there are any.")] = None,
    address: Annotated[str | None, _option("RAY", "Join this Ray cluster.")] = None,
) -> None:
    """Measure a model's clean and robust accuracy, and write the report. Running it again resumes."""
    from sweep import evaluation
    from sweep.cli import FAILED, INTERRUPTED

    try:
        result = evaluation.evaluate(
            model,
            images,
            eps=[each for text in eps for each in text.split(",")] if eps else None,
            norm=norm,
            attack=attack,
            weights=weights,
            args=dict(map(_argument, arg or ())) or None,
            name=name,
            mean=_numbers("--mean", mean, float),
            std=_numbers("--std", std, float),
            size=_numbers("--size", size, int),
            classes=classes,
            split=split,
            count=count,
            out=out,
            workers=workers,
            device=device,
            address=address,
        )
    except KeyboardInterrupt:
        print("Interrupted. Progress is saved; the same command resumes.", file=sys.stderr)
        raise typer.Exit(INTERRUPTED) from None
    print(result)
    if result.failed:
        raise typer.Exit(FAILED)


def _argument(text: str) -> tuple[str, Any]:
    from sweep.job.overrides import read_value

    key, equals, value = (part.strip() for part in text.partition("="))
    if not (equals and key.isidentifier()):
        raise InputError(f"--arg: give a name and a value, as in depth=28, not {text!r}")
    return key, read_value(value)


def _numbers(option: str, text: str | None, kind: type) -> list[Any] | None:
    try:
        return None if text is None else [kind(each) for each in text.split(",")]
    except ValueError:
        wanted = "whole numbers" if kind is int else "numbers"
        raise InputError(f"{option}: give {wanted} with commas between them, not {text!r}") from None
