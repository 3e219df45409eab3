"""From a file of ``torch.save`` or of safetensors to its contents. No code in it is ever run."""

import json
import pickle
import pickletools
import re
import shutil
import zipfile
from io import BytesIO
from pathlib import Path
from typing import IO, Any

import torch

from slotfuse.out_of_memory import is_out_of_memory

_NEWER_PROTOCOLS = (b"\x80\x03", b"\x80\x04", b"\x80\x05")
# Before its zip format, torch.save wrote this many pickles and then the tensors' bytes.
_PICKLES_IN_AN_UNZIPPED_FILE = 5
_MARK_OF_AN_UNZIPPED_FILE = torch.serialization.MAGIC_NUMBER.to_bytes(10, "little")
# Protocol 2 has no instructions for sets. No model reads one, so a list serves.
_INSTEAD_OF = {"FRAME": b"", "EMPTY_SET": pickle.EMPTY_LIST, "ADDITEMS": pickle.APPENDS}


def read_contents(path: Path) -> Any:
    """What the file holds, on the CPU. A `ValueError` says why it cannot be read."""
    with path.open("rb") as file:
        # A safetensors file starts with the length of its header, which is JSON.
        start = file.read(32)
        if start[8:9] == b"{":
            return _read_safetensors(path)
        try:
            return torch.load(_checked(file), map_location="cpu", weights_only=True)
        except Exception as error:  # damaged bytes raise all kinds
            if is_out_of_memory(error):
                raise
            foreign = re.search(r"GLOBAL (\S+)", str(error))
            if isinstance(error, pickle.UnpicklingError) and foreign:
                raise ValueError(
                    f"holds a pickled {foreign[1]}, which is not safe to load; "
                    "save tensors, numbers, strings, lists and dicts only"
                ) from error
            if _MARK_OF_AN_UNZIPPED_FILE in start and "zipfile format" in str(error):
                raise ValueError(
                    f"is in torch.save's old unzipped format, which torch {torch.__version__} "
                    "cannot load safely; load it with torch 2.13 and save it again"
                ) from error
            raise ValueError("is damaged, or is no file of torch.save or safetensors") from error


def _read_safetensors(path: Path) -> dict[str, Any]:
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, framework="pt") as file:
            names, metadata = file.keys(), file.metadata() or {}
            weights = {name: file.get_tensor(name) for name in names}
    except SafetensorError as error:
        raise ValueError(f"is a damaged safetensors file: {error}") from error
    beside = path.with_name("config.json")
    if "config" not in metadata and not beside.is_file():
        raise ValueError(
            "is a safetensors file without a config: put the model's fields, as JSON, "
            f"under 'config' in its metadata or in {beside}"
        )
    try:
        config = json.loads(metadata["config"] if "config" in metadata else beside.read_bytes())
    except ValueError as error:
        raise ValueError(f"its config is not valid JSON: {error}") from error
    architecture = {key: value for key, value in metadata.items() if key == "architecture"}
    return {"model_state": weights, "config": config, **architecture}


def _checked(file: IO[bytes]) -> IO[bytes]:
    """`file` with its checksums verified, and in the pickle protocol that PyTorch reads safely."""
    if zipfile.is_zipfile(file):
        with zipfile.ZipFile(file) as archive:
            # torch.load ignores the checksums. They are all 0 if they were switched off.
            for entry in archive.infolist():
                if not entry.CRC:
                    del entry.CRC  # zipfile then compares none
            if archive.testzip():
                raise zipfile.BadZipFile("a checksum differs")
            (name,) = (name for name in archive.namelist() if name.endswith("/data.pkl"))
            if (pickled := archive.read(name)).startswith(_NEWER_PROTOCOLS):
                return _with_entry(archive, name, _in_protocol_2(BytesIO(pickled)))
    file.seek(0)
    is_newer = file.read(2) in _NEWER_PROTOCOLS
    file.seek(0)
    if is_newer:
        pickles = [_in_protocol_2(file) for _ in range(_PICKLES_IN_AN_UNZIPPED_FILE)]
        return BytesIO(b"".join([*pickles, file.read()]))
    return file


def _with_entry(archive: zipfile.ZipFile, replaced: str, contents: bytes) -> IO[bytes]:
    """A copy of `archive` in memory, in which the entry `replaced` holds `contents`."""
    file = BytesIO()
    with zipfile.ZipFile(file, "w") as copy:
        for name in archive.namelist():
            source = BytesIO(contents) if name == replaced else archive.open(name)
            with source, copy.open(name, "w", force_zip64=True) as entry:
                shutil.copyfileobj(source, entry)
    file.seek(0)
    return file


def _in_protocol_2(file: IO[bytes]) -> bytes:
    """The next pickle in `file`, respelt instruction by instruction. None of them is carried out.

    ``weights_only=True`` understands protocol 2 alone. It still decides what may be loaded.
    """
    start = file.tell()
    instructions: list[tuple[str, Any, int]] = [
        (op.name, value, file.tell()) for op, value, _ in pickletools.genops(file)
    ]
    file.seek(start)
    spelt: list[bytes] = []
    # Protocol 4 names a class by two strings, each of which may be fetched from the memo.
    strings: list[str | None] = []  # the string that each entry of `spelt` pushes, if any
    memo: list[str | None] = []
    for name, value, end in instructions:
        code, string = file.read(end - file.tell()), None
        if name == "PROTO":
            code = pickle.PROTO + b"\x02"
        elif name == "MEMOIZE":
            code = pickle.LONG_BINPUT + len(memo).to_bytes(4, "little")
            memo.append(strings[-1])
            if memo[-1] is not None:
                continue
        elif name == "STACK_GLOBAL":
            code = pickle.GLOBAL + f"{strings[-2]}\n{strings[-1]}\n".encode()
            del spelt[-2:], strings[-2:]
        elif name.endswith("BINGET") and memo and memo[value] is not None:
            code, string = _literal(memo[value]), memo[value]
        elif "BINUNICODE" in name or "BINBYTES" in name:
            code, string = _literal(value), value if isinstance(value, str) else None
        if code := _INSTEAD_OF.get(name, code):
            spelt.append(code)
            strings.append(string)
    return b"".join(spelt)


def _literal(value: object) -> bytes:
    """The instructions of protocol 2 that push `value`, and leave the memo alone."""
    return pickletools.optimize(pickle.dumps(value, protocol=2))[2:-1]
