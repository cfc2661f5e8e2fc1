"""Writing a set of files, such as a report, into a folder that may also hold the user's own."""

import json
import posixpath
import zlib
from collections.abc import Mapping

from sweep.errors import InputError
from sweep.store.folder import Folder

RECORD = ".advsweep-wrote.json"

Written = Mapping[str, list[int]]  # for each file, the CRC-32 of the versions that are ours


def recorded(folder: Folder) -> Written:
    try:
        return {file: list(versions) for file, versions in json.loads(folder.read(RECORD) or b"").items()}
    except (ValueError, TypeError, AttributeError):
        return {}


def replace_outputs(folder: Folder, files: Mapping[str, bytes], earlier: Written) -> None:
    """Writes `files`, and deletes the other `earlier` ones. A file that has changed since is the user's, and stays."""
    new = {file: [zlib.crc32(content)] for file, content in files.items()}
    both = {file: [*earlier.get(file, ()), *new.get(file, ())] for file in [*earlier, *new]}

    def is_ours(file: str) -> bool:
        return (content := folder.read(file)) is not None and zlib.crc32(content) in both[file]

    if taken := [file for file in files if folder.is_taken(file) and not is_ours(file)]:
        raise in_the_way(folder, taken)
    folder.make()
    # The record goes first, so that after a kill the files of both versions are still known as ours.
    folder.write(RECORD, json.dumps(both).encode())
    for file, content in files.items():
        folder.write(file, content)
    for file in earlier.keys() - files.keys():
        # A record may have come with someone else's store, and must not reach outside its folder.
        if not posixpath.normpath(file).startswith(("/", "..")) and is_ours(file):
            folder.delete(file)
    folder.write(RECORD, json.dumps(new).encode())


def in_the_way(folder: Folder, files: list[str]) -> InputError:
    others = f", like {len(files) - 1:,} more there," if len(files) > 1 else ""
    return InputError(
        f"{folder.url(files[0])}{others} is not a file that sweep wrote, or was changed since, so it is not replaced; "
        "move it, or give --to another folder"
    )
