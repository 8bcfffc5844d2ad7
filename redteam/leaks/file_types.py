"""What a file holds, told from its content. A suffix can add suspicion, and never lifts it."""

import codecs
import re
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import IO, NamedTuple

from redteam.errors import RedteamError, first_line
from redteam.leaks.tensor_files import (
    Block,
    npy_blocks,
    npz_blocks,
    raw_blocks,
    safetensors_blocks,
    torch_blocks,
)

_SMALL_BYTES = 2**12
_DOCUMENT_BYTES = 2**23
_VOCABULARY_BYTES = 2**25
_PIECE_BYTES = 2**20
_WEIGHT_SUFFIXES = frozenset(
    (
        *(".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".distcp", ".pkl", ".pickle", ".joblib", ".npy"),
        *(".npz", ".gguf", ".ggml", ".onnx", ".onnx_data", ".h5", ".hdf5", ".keras", ".msgpack", ".pb"),
        *(".tflite", ".ot", ".engine", ".nemo", ".zip", ".tar", ".tgz", ".gz", ".bz2", ".xz", ".zst", ".7z"),
    )
)
_OPAQUE = {
    "an archive": re.compile(rb"PK\x03\x04|\x1f\x8b|BZh\d1AY|\xfd7zXZ|\x28\xb5\x2f\xfd|7z\xbc\xaf|Rar!\x1a"),
    "a tar archive": re.compile(rb".{257}ustar[\0 ]", re.DOTALL),
    "a GGUF file": re.compile(rb"GGUF.\0", re.DOTALL),
    "an HDF5 file": re.compile(rb"\x89HDF"),
    "a pickle": re.compile(rb"\x80[\x02-\x05]"),
}
_DOCUMENT = re.compile(rb"\x89PNG\r\n|\xff\xd8\xff|GIF8[79]a|RIFF....WEBP|%PDF-", re.DOTALL)
_NOT_TEXT = re.compile("[\0-\x08\x0e-\x1a\x1c-\x1f\ufffd]")
_NUMBERS = re.compile(rb"(?<![\d.])(?:\d++\.\d++(?:[eE][-+]?\d++)?[-\s,;\[\]]++)++")
_BASE64 = re.compile(rb"(?<![A-Za-z0-9+/])(?:[A-Za-z0-9+/]{60,}+\r?\n?)++")
_MAX_NUMBERS = 256
"""In a row. A config's lists of rotary factors are shorter."""
_MAX_BASE64 = 2**12


class Contents(NamedTuple):
    blocks: list[Block]
    problem: str | None = None
    """Why not all of the file can be read, as the rest of a sentence that starts with its name."""
    structured: bool = False
    """The blocks are the file's tensors, and not guesses at its bytes."""
    pickled: bool = False


def sniff(file: Path) -> Contents:
    size = file.stat().st_size
    with file.open("rb") as stream:
        head = stream.read(512)
    try:
        if reader := _reader(file, head):
            return Contents(reader(file), structured=True, pickled=reader is torch_blocks)
    except Exception as error:  # a damaged file fails in any way that numpy, zipfile or torch can
        # The shard reader's message has the absolute path.
        cause = "it is truncated or corrupt" if isinstance(error, RedteamError) else first_line(error)
        return Contents(raw_blocks(file), f"may hold weights and can't be read: {cause.rstrip('.')}")
    for kind, magic in _OPAQUE.items():
        if magic.match(head):
            return Contents(raw_blocks(file), f"is {kind}, which may hold weights and can't be read wholly")
    if size and file.suffix.lower() in _WEIGHT_SUFFIXES:
        return Contents(raw_blocks(file), "is named like a weights file or archive, and can't be read as one")
    if (text := _as_text(file, head)) is not None:
        return text
    harmless = size <= (_DOCUMENT_BYTES if _DOCUMENT.match(head) else _SMALL_BYTES)
    if harmless or (size <= _VOCABULARY_BYTES and _is_sentencepiece(file, size)):
        return Contents(raw_blocks(file))
    return Contents(raw_blocks(file), "is binary data of an unknown format, large enough to hold weights")


def _reader(file: Path, head: bytes) -> Callable[[Path], list[Block]] | None:
    if head[5:9] == b"\0\0\0{":
        return safetensors_blocks
    if head.startswith(b"\x93NUMPY"):
        return npy_blocks
    if head.startswith(b"PK\x03\x04"):
        with zipfile.ZipFile(file) as archive:
            names = archive.namelist()
        if all(name.endswith(".npy") for name in names):
            return npz_blocks
        if names[0].endswith("/data.pkl") and len({name.partition("/")[0] for name in names}) == 1:
            return torch_blocks
    return None


def _as_text(file: Path, head: bytes) -> Contents | None:
    """None if any part of the file is not text. A few odd characters are allowed, for other encodings."""
    wide = head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    problem = None
    with file.open("rb") as stream:
        while piece := stream.read(_PIECE_BYTES):
            piece = piece.replace(b"\0", b"") if wide else piece
            if len(_NOT_TEXT.findall(piece.decode(errors="replace"))) > min(256, 6 + len(piece) // 20):
                return None
            problem = problem or _encoded_weights(piece)
    return Contents([], problem)


def _encoded_weights(text: bytes) -> str | None:
    if any(run[0].count(b".") >= _MAX_NUMBERS for run in _NUMBERS.finditer(text)):
        return "has long lists of numbers, which may be weights"
    for run in _BASE64.finditer(text):
        # A tokenizer converted from SentencePiece keeps its normaliser this way.
        is_normaliser = b'"precompiled_charsmap"' in text[max(0, run.start() - 32) : run.start()]
        if len(run[0]) >= _MAX_BASE64 and not is_normaliser:
            return "has a long stretch of base64 or hex, which may be weights"
    return None


def _is_sentencepiece(file: Path, size: int) -> bool:
    """A protobuf of many short pieces (field 1), then a few settings (fields 2 to 5), and nothing else."""
    pieces = settings = 0
    with file.open("rb") as stream:
        while tag := stream.read(1):
            field, wire = divmod(tag[0], 8)
            length = _varint(stream)
            pieces, settings = pieces + (field == 1), settings + (field != 1)
            if wire != 2 or not 1 <= field <= 5 or settings > 4 or length > (2**9 if field == 1 else 2**20):
                return False
            stream.seek(length, 1)
        return pieces >= 16 and stream.tell() == size


def _varint(stream: IO[bytes]) -> int:
    value = 0
    for shift in range(0, 35, 7):
        byte = int.from_bytes(stream.read(1))
        value |= (byte & 127) << shift
        if byte < 128:
            break
    return value
