"""Many nodes write one model, and each file is written by one node.

An NFS client writes back whole pages of its cache, so two nodes that write different bytes of one page can undo each
other's, even in a file that already has its size. The ranks of one node share a cache.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist

from megarl.runtime.ranks import RankGroup
from megarl.weights.hf_files import SafetensorsWriter
from megarl.weights.layouts import Box
from megarl.weights.sources import Slab


def slabs_to_write(
    writer: SafetensorsWriter, mine: list[Box], read: Callable[[Box], torch.Tensor], ranks: RankGroup
) -> Iterator[Slab]:
    """Collective. A file goes to the node that holds most of it, and the others send that node their boxes."""
    held = ranks.all_gather(mine)
    me = ranks.rank
    per_node = ranks.local_size
    shares: dict[str, Counter[int]] = defaultdict(Counter)
    for rank, boxes in enumerate(held):
        for box in boxes:
            shares[writer.places[box.key][0]][rank // per_node] += box.size
    nodes = {file: share.most_common(1)[0][0] for file, share in shares.items()}
    # All ranks go through the transfers in one order, so none waits for another that waits for it.
    for box, owner in sorted((box, rank) for rank, boxes in enumerate(held) for box in boxes):
        writing_rank = nodes[writer.places[box.key][0]] * per_node + owner % per_node
        if me == owner == writing_rank:
            yield box, read(box)
        elif me in (owner, writing_rank):
            values = torch.empty(box.rows, box.cols, dtype=writer.tensors[box.key].dtype)
            if me == owner:
                dist.send(values.copy_(read(box).detach()).view(torch.uint8), writing_rank, ranks.io_group)
            else:
                dist.recv(values.view(torch.uint8), owner, ranks.io_group)
                yield box, values
