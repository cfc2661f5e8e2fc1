"""Setuptools' build back end, with one more file in an editable install.

Setuptools' finder for such an install is asked last, so any folder named `sweep` beside a user's script, a store for
example, would be imported as an empty package. A real package in site-packages comes before such a folder.
"""

import base64
import hashlib
import zipfile
from pathlib import Path
from typing import Any

from setuptools import build_meta
from setuptools.build_meta import *  # noqa: F403

_REDIRECT = '''"""Stands for the package in the checkout."""

import importlib.util
import sys

spec = importlib.util.spec_from_file_location(__name__, {file!r})
sys.modules[__name__] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules[__name__])
'''


def build_editable(wheel_directory: str, config_settings: Any = None, metadata_directory: str | None = None) -> str:
    name = build_meta.build_editable(wheel_directory, config_settings, metadata_directory)
    with zipfile.ZipFile(Path(wheel_directory, name)) as wheel:
        files = {each: wheel.read(each) for each in wheel.namelist()}
    files["sweep/__init__.py"] = code = _REDIRECT.format(file=str(Path("sweep/__init__.py").resolve())).encode()
    digest = base64.urlsafe_b64encode(hashlib.sha256(code).digest()).rstrip(b"=")
    record = next(each for each in files if each.endswith(".dist-info/RECORD"))
    files[record] += b"sweep/__init__.py,sha256=%s,%d\n" % (digest, len(code))
    with zipfile.ZipFile(Path(wheel_directory, name), "w") as wheel:
        for each, content in files.items():
            wheel.writestr(each, content)
    return name
