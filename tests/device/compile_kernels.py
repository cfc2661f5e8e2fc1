"""Compiles every Triton kernel ahead of time, which needs no GPU, and prints each one's size."""

import importlib
import sys
from pathlib import Path

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

POINTERS = {
    "i64": "recipe keys",
    "i8": "moves",
    "u8": "population clean children",
    "fp32": "signs levels gradient steps bounds stepped",
}
TYPES = {name: f"*{kind}" for kind, names in POINTERS.items() for name in names.split()} | {"BLOCK": "constexpr"}

for file in sorted((Path(__file__).parents[2] / "kernels").glob("*_triton.py")):
    module = importlib.import_module(f"sweep.kernels.{file.stem}")
    for name, kernel in vars(module).items():
        if name.endswith("_kernel"):
            source = ASTSource(
                kernel, {argument: TYPES.get(argument, "i32") for argument in kernel.arg_names}, {"BLOCK": module.BLOCK}
            )
            print(name, len(triton.compile(source, target=GPUTarget("cuda", int(sys.argv[1]), 32)).asm["cubin"]))
