"""`python -m sweep`, which does what the `sweep` command does."""

import sys

# Python has put the working folder first, where a user's `random.py` would hide the library.
if not sys.flags.safe_path:
    del sys.path[0]

from sweep.cli import main

main()
