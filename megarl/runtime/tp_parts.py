"""Into how many parts a tensor-parallel collective is cut, so that each travels beside another's product."""

import math

MAX_PARTS = 4  # one part's traffic has nothing to run beside
PART_ELEMENTS = 1 << 23  # 16 MiB in bfloat16. NCCL is well below its best rate on less


def wanted_parts(tokens: int, width: int) -> int:
    """Returns 1, 2 or 4: the number of parts for an activation of this gathered size."""
    return 2 ** int(math.log2(max(1, min(MAX_PARTS, tokens * width // PART_ELEMENTS))))
