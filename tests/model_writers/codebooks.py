"""Prints kernels/types/codebooks.c, from the tables in the gguf package."""

from gguf import quants

PER_ROW = 16
BOOKS = {
    "iq2_xxs": quants.IQ2_XXS,
    "iq2_xs": quants.IQ2_XS,
    "iq2_s": quants.IQ2_S,
    "iq3_xxs": quants.IQ3_XXS,
    "iq3_s": quants.IQ3_S,
    "iq1": quants.IQ1_S,
}
PACKED = ("iq2_xxs", "iq3_xxs", "iq3_s")
NAMES = ", ".join("abcdefghijklmnop")
HEAD = f"""\
/* Written by tests/model_writers/codebooks.py. The codebooks are part of the GGUF format; their values come
 * from the gguf package (MIT licence, Copyright (c) 2023 Georgi Gerganov).
 *
 * An entry is four hex digits, which hold the number of each value's level, lowest bits first. */
#include "kernels/types/codebooks.h"

/* clang-format off */
#define LEVEL(x, bits, i) ((x) >> (bits) * (i) & ((1 << (bits)) - 1))
#define VALUE(levels, x, bits, i) ((UINT64_C(levels) >> 8 * LEVEL(x, bits, i) & 255) << 8 * (i))
#define TWO(l, x, bits, i) (VALUE(l, x, bits, i) | VALUE(l, x, bits, (i) + 1))
#define FOUR(l, x, bits, i) (TWO(l, x, bits, i) | TWO(l, x, bits, (i) + 2))
#define OF4(l, x) FOUR(l, x, 4, 0)
#define OF8(l, x) (FOUR(l, x, 2, 0) | FOUR(l, x, 2, 4))
#define ROW({NAMES}) \\
    {", ".join(f"ENTRY(0x##{name})" for name in "abcdefgh")}, \\
    {", ".join(f"ENTRY(0x##{name})" for name in "ijklmnop")},
"""


def table(name: str) -> str:
    kind = BOOKS[name]
    kind.init_grid()
    assert kind.grid is not None
    count, size = kind.grid_shape
    levels = list(kind.grid_map)
    entries = [
        f"{sum(levels.index(value) << 16 // size * i for i, value in enumerate(entry)):04x}"
        for entry in kind.grid.reshape(count, size)
    ]
    stored = bytes(level - min(levels[0], 0) for level in levels)
    rows = [f"    ROW({', '.join(entries[at : at + PER_ROW])})" for at in range(0, count, PER_ROW)]
    lines = [
        " \\\n".join([f"#define {name.upper()}_ROWS", *rows]),
        f"#define ENTRY(x) OF{size}(0x{stored[::-1].hex()}, x)",
        f"const uint{8 * size}_t codebook_{name}[{count}] = {{{name.upper()}_ROWS}};",
        "#undef ENTRY",
    ]
    if name in PACKED:
        lines += [
            "#define ENTRY(x) x",
            f"const PackedCodebook packed_{name} = {{{{{name.upper()}_ROWS}}, {{{', '.join(map(str, stored))}}}}};",
            "#undef ENTRY",
        ]
    return "\n".join(lines) + "\n"


def source() -> str:
    return "\n".join([HEAD, *map(table, BOOKS)])


if __name__ == "__main__":
    print(source(), end="")
