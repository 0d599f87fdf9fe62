"""A model of torch's CUDA caching allocator (c10/cuda/CUDACachingAllocator.cpp), on one stream.

It takes memory from the driver in segments, cuts blocks from them, and can give back only a segment that is wholly
free. So one small tensor that was cut from a large freed block keeps all of that block from vLLM.
"""

from bisect import bisect_left, insort
from dataclasses import dataclass
from itertools import count

MIB = 2**20
ROUNDING = 512
SMALL = MIB
SMALL_SEGMENT = 2 * MIB
MEDIUM = 10 * MIB
MEDIUM_SEGMENT = 20 * MIB
LARGE_ROUNDING = 2 * MIB


@dataclass(eq=False)
class Segment:
    size: int
    is_small: bool  # small and large blocks have separate pools
    in_use: int = 0  # blocks


@dataclass(eq=False)
class Block:
    segment: Segment
    address: int
    size: int
    is_free: bool = True
    before: "Block | None" = None
    after: "Block | None" = None


def _by_size(block: Block) -> tuple[int, int]:
    return block.size, block.address


def _round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


class CachingAllocator:
    def __init__(self) -> None:
        self.pools: dict[bool, list[Block]] = {True: [], False: []}  # the free blocks, smallest first
        self.addresses = count(step=1 << 48)
        self.held = 0  # bytes of the segments that cannot be given back

    def allocate(self, size: int) -> Block:
        """Returns a block cut from the smallest free block that is large enough, or else from a new segment."""
        size = _round_up(size, ROUNDING)
        is_small = size <= SMALL
        pool = self.pools[is_small]
        best = bisect_left(pool, (size, 0), key=_by_size)
        block = pool.pop(best) if best < len(pool) else self._new_segment(size)
        if block.size - size > (0 if is_small else SMALL):
            rest = Block(block.segment, block.address + size, block.size - size, before=block, after=block.after)
            if block.after:
                block.after.before = rest
            block.size = size
            block.after = rest
            insort(pool, rest, key=_by_size)
        block.is_free = False
        self.held += 0 if block.segment.in_use else block.segment.size
        block.segment.in_use += 1
        return block

    def free(self, block: Block) -> None:
        pool = self.pools[block.segment.is_small]
        block.is_free = True
        block.segment.in_use -= 1
        self.held -= 0 if block.segment.in_use else block.segment.size
        for neighbour in (block.before, block.after):
            if neighbour and neighbour.is_free:
                del pool[bisect_left(pool, _by_size(neighbour), key=_by_size)]
                block = _joined(neighbour, block) if neighbour is block.before else _joined(block, neighbour)
        insort(pool, block, key=_by_size)

    def empty_cache(self) -> None:
        for pool in self.pools.values():
            pool[:] = [block for block in pool if block.segment.in_use]

    def _new_segment(self, size: int) -> Block:
        whole = SMALL_SEGMENT if size <= SMALL else MEDIUM_SEGMENT if size < MEDIUM else _round_up(size, LARGE_ROUNDING)
        return Block(Segment(whole, size <= SMALL), next(self.addresses), whole)


def _joined(first: Block, second: Block) -> Block:
    first.size += second.size
    first.after = second.after
    if second.after:
        second.after.before = first
    return first
