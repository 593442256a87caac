"""A second reader of packs, which follows docs/reference/file-formats.md and shares nothing with the runtime. It can
also write one back with any cut, as another writer might."""

import ctypes
import struct
from dataclasses import dataclass, field
from pathlib import Path

import zstandard

BLOCK = 4096
NO_EXPERT = 65535
HEADER = struct.Struct("<8sIIQQQQII")
ENTRY = struct.Struct("<BBHI16s")
SEGMENT = struct.Struct("<QQIIHHI")

_xxh3 = ctypes.CDLL("libxxhash.so.0").XXH3_64bits
_xxh3.restype = ctypes.c_uint64
_xxh3.argtypes = [ctypes.c_char_p, ctypes.c_size_t]


def checksum(data):
    return _xxh3(bytes(data), len(data))


def padded(size):
    return size + -size % BLOCK


def pad(data):
    return bytes(data).ljust(padded(len(data)), b"\0")


@dataclass
class Segment:
    place: int  # of its description, in the file
    offset: int
    checksum: int
    length: int
    stored_length: int
    layer: int
    expert: int
    codec: int


@dataclass
class Entry:
    kind: int
    name: str
    type: str
    shape: tuple
    segments: list = field(default_factory=list)
    data: bytes = b""


class Pack:
    """Reads the whole file, asserting every rule of the specification."""

    def __init__(self, path):
        self.raw = raw = Path(path).read_bytes()
        magic, version, self.naming, size, self.index_size, index_sum, self.fingerprint, entries, segments = (
            HEADER.unpack_from(raw)
        )
        assert (magic, version, size) == (b"OFFLPACK", 1, len(raw))
        assert raw[:BLOCK] == pad(raw[:56] + struct.pack("<Q", checksum(raw[:56])))
        self._at = BLOCK
        self.entries = [self._read_entry() for _ in range(entries)]
        assert self._at == BLOCK + self.index_size and checksum(raw[BLOCK : self._at]) == index_sum
        assert not any(raw[self._at : padded(self._at)])

        self.segments = sorted((s for entry in self.entries for s in entry.segments), key=lambda s: s.offset)
        assert len(self.segments) == segments
        ends = [padded(self._at)] + [s.offset + padded(s.stored_length) for s in self.segments]
        assert ends == [s.offset for s in self.segments] + [size]
        self.tensors = {entry.name: entry for entry in self.entries if entry.kind == 0}
        self.files = {entry.name: entry for entry in self.entries if entry.kind == 1}
        assert len(self.tensors) + len(self.files) == entries

    def _take(self, layout):
        values = struct.unpack_from(layout, self.raw, self._at)
        self._at += struct.calcsize(layout)
        return values

    def _read_entry(self):
        kind, rank, name_length, count, type_name = self._take(ENTRY.format)
        *shape, name = self._take(f"<{rank}Q{name_length}s")
        segments = [Segment(self._at, *self._take(SEGMENT.format)) for _ in range(count)]
        data = b"".join(map(self._read_segment, segments))
        return Entry(kind, name.decode(), type_name.rstrip(b"\0").decode(), tuple(shape), segments, data)

    def _read_segment(self, segment):
        stored = self.raw[segment.offset : segment.offset + segment.stored_length]
        assert self.raw[segment.offset : segment.offset + padded(len(stored))] == pad(stored)
        assert checksum(stored) == segment.checksum and segment.codec in (0, 1)
        data = zstandard.decompress(stored, segment.length) if segment.codec else stored
        assert len(stored) <= len(data) == segment.length
        return data

    def record(self, layer, expert):
        return [s for s in self.segments if (s.layer, s.expert) == (layer, expert)]

    def write(self, path, next_length):
        """Cuts each entry wherever `next_length()` says, compresses what shrinks, and stores segments backwards."""
        cuts = []
        for entry in self.entries:
            cuts.append([])
            at = 0
            while plain := entry.data[at : at + next_length()]:
                cuts[-1].append((len(plain), min(plain, zstandard.compress(plain), key=len)))
                at += len(plain)
        index_size = self.index_size + SEGMENT.size * (sum(map(len, cuts)) - len(self.segments))
        body = [pad(stored) for cut in cuts for _, stored in cut][::-1]
        offset = size = BLOCK + padded(index_size) + sum(map(len, body))
        index = bytearray()
        for entry, cut in zip(self.entries, cuts, strict=True):
            name = entry.name.encode()
            index += ENTRY.pack(entry.kind, len(entry.shape), len(name), len(cut), entry.type.encode())
            index += struct.pack(f"<{len(entry.shape)}Q", *entry.shape) + name
            for length, stored in cut:
                offset -= padded(len(stored))
                codec = len(stored) < length
                index += SEGMENT.pack(offset, checksum(stored), length, len(stored), NO_EXPERT, NO_EXPERT, codec)
        header = HEADER.pack(b"OFFLPACK", 1, self.naming, size, index_size, 0, self.fingerprint, len(cuts), len(body))
        Path(path).write_bytes(resealed(pad(header) + pad(index) + b"".join(body)))


def resealed(raw):
    """The same bytes with the checksums of the index and of the header made right."""
    raw = bytearray(raw)
    (index_size,) = struct.unpack_from("<Q", raw, 24)
    struct.pack_into("<Q", raw, 32, checksum(raw[BLOCK : BLOCK + index_size]))
    struct.pack_into("<Q", raw, 56, checksum(raw[:56]))
    return raw
