"""A stable sort of integers in linear time, and the search in what it gives.

It is a radix sort from the lowest digit up. Each pass is two kernels: one counts the digits in each
tile of the row, and one moves every word to its place. A word may carry a payload, such as its
first position, in the bits that are not sorted by.
"""

from __future__ import annotations

from mlir import ir

from rockfuse.lowering.splitting import Split
from rockfuse_dialects import rock
from rockfuse_dialects.attributes import shape_of
from rockfuse_dialects.sizes import maximum, minimum

# Each workgroup reads the counts of all tiles in its row, so a row has few: some to begin with,
# and one more for each so many words.
_FIRST_TILES, _WORDS_PER_TILE, _MAX_TILES = 16, 8192, 256
_MAX_WORKGROUPS = 2048


def sort(words: ir.Value, bits: range) -> ir.Value:
    """Each row of (B, N) i64 `words`, ascending in the unsigned number that `bits` hold.

    N is under 2**31. Bits above the range, up to a whole digit, are sorted by too.
    """
    batch, length = shape_of(words)
    wanted = minimum(_FIRST_TILES + length // _WORDS_PER_TILE, _MAX_TILES)
    room = maximum(_MAX_WORKGROUPS // maximum(batch, 1), 1)
    tiles = Split.of(length, minimum(wanted, room), rock.RADIX)
    for shift in bits[:: rock.DIGIT_BITS]:
        settings, shape = {"shift": shift, "tile": tiles.chunk}, (batch, tiles.parts, rock.RADIX)
        counts = rock.create("rock.histogram", [words], shape, "i32", **settings)
        words = rock.create("rock.distribute", [words, counts], (batch, length), "i64", **settings)
    return words


def search(ascending: ir.Value, wanted: ir.Value) -> ir.Value:
    """How many elements in its row of (B, N) are less than each of (B, V), as i32."""
    return rock.create("rock.search", [ascending, wanted], shape_of(wanted), "i32")
