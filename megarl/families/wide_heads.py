"""The sizes of attention in tiles, which the trainer and the planner share."""

FLASH_HEAD_SIZE = 256  # the most that torch's flash attention takes. Wider heads attend in tiles
TILE_SCORES = 1 << 25  # the most in one: 128 MiB in float32
