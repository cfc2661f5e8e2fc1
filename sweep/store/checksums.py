"""A file of the store holds a CRC-32 of all its other bytes, so that a change anywhere in it shows.

Parquet's page checksums leave out the footer and the pages' headers, and Polars does not verify them.
"""

import json
import zlib
from collections.abc import Mapping

_LABEL, _DIGITS = b"advsweep crc32 ", 8
BLANK = _LABEL.decode() + "-" * _DIGITS  # written where the format has room for text, and then filled in


def filled_in(content: bytes) -> bytes:
    """Gives the content with its checksum in place of its last BLANK."""
    fill_in(memoryview(whole := bytearray(content)), len(whole))
    return bytes(whole)


def fill_in(content: memoryview, tail: int) -> None:
    """Does that in place, for a BLANK within so many bytes of the end."""
    at = len(content) - tail + bytes(content[-tail:]).rindex(BLANK.encode()) + len(_LABEL)
    content[at : at + _DIGITS] = _checksum(content, at)


def has_checksum(content: bytes) -> bool:
    return _LABEL in content


def is_intact(content: bytes) -> bool:
    at = content.rfind(_LABEL) + len(_LABEL)
    return at >= len(_LABEL) and content[at : at + _DIGITS] == _checksum(memoryview(content), at)


def with_header(weights: bytes, metadata: Mapping[str, str]) -> bytes:
    """Adds metadata and a checksum to the header of a safetensors file."""
    header, end = _header(weights)
    header["__metadata__"] = {**header.get("__metadata__", {}), **metadata, "checksum": BLANK}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)  # The tensors stay aligned.
    return filled_in(len(text).to_bytes(8, "little") + text + weights[end:])


def header_metadata(weights: bytes) -> dict[str, str]:
    return _header(weights)[0].get("__metadata__", {})


def _header(weights: bytes) -> tuple[dict[str, dict[str, str]], int]:
    end = 8 + int.from_bytes(weights[:8], "little")
    return json.loads(weights[8:end]), end


def _checksum(content: memoryview, at: int) -> bytes:
    return b"%08x" % zlib.crc32(content[at + _DIGITS :], zlib.crc32(content[:at]))
