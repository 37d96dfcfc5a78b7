"""The loads that the benchmarks share."""

from dataclasses import dataclass

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
PAGE_BYTES = 4 * KIB


@dataclass(frozen=True)
class Cell:
    """Objects take the sizes in turn. The depth is the size of a batch, or the number of calls in flight."""

    name: str
    sizes: tuple[int, ...]
    depth: int

    def batch(self) -> list[int]:
        return [self.sizes[at % len(self.sizes)] for at in range(self.depth)]

    def reaches(self, size: int) -> bool:
        """Whether most of the bytes are in objects of at least this size."""
        return 2 * sum(own for own in self.sizes if own >= size) > sum(self.sizes)

    def whole_pages(self) -> list[int]:
        """The sizes for peers whose O_DIRECT fails on a part of a page."""
        return [-(-size // PAGE_BYTES) * PAGE_BYTES for size in self.sizes]

    def flags(self) -> list[str]:
        """For `headrace bench`."""
        return [f"--size={','.join(map(str, self.sizes))}", f"--depth={self.depth}"]


def even(size: int, depth: int) -> Cell:
    name = next((f"{size // unit} {name}" for unit, name in [(MIB, "MiB"), (KIB, "KiB")] if size % unit == 0), None)
    return Cell(f"{name or f'{size:,} B'} x{depth}", (size,), depth)


ROUND = [even(4 * KIB, 1), even(4 * KIB, 64), even(128 * KIB, 32), even(MIB, 1), even(MIB, 16), even(16 * MIB, 2)]
# From 300 B to 3 MiB. fio gives each size a whole percentage, so their number divides 100.
MIXED = Cell("mixed x20", tuple(int(300 * 1.628**step) for step in range(20)), 20)
CELLS = [*ROUND, even(70_001, 7), even(1_500_001, 5), MIXED]
