"""What a process really allocates, from the events of torch's allocator. It shares nothing with the planner's count."""

import torch
from torch._C._profiler import _EventType
from torch.profiler import profile, record_function
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves

MEASURED, UNCOUNTED = "measured", "uncounted"


class CollectivesOnCopies(TorchDispatchMode):
    """Runs each collective to its end, on copies that are not counted.

    A thread of gloo's keeps a collective's tensors for a moment after it has reported the end. If it is the last to let
    go of one, the block is freed late, and on a thread that the profiler does not hear. Sends and receives have no such
    thread, and waiting for them here could deadlock.
    """

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace != "c10d" or op.__name__.startswith(("send", "recv")):
            return op(*args, **(kwargs or {}))
        with record_function(UNCOUNTED):
            given, structure = tree_flatten(args)
            copies = [one.clone() if torch.is_tensor(one) else one for one in given]
            result = op(*structure.unflatten(copies), **(kwargs or {}))
            tree_leaves(result)[-1].wait()
            for one, copy in reversed(list(zip(given, copies, strict=True))):  # an output may lie within an input
                if torch.is_tensor(one):
                    one.copy_(copy)
        return result


def peak_bytes(work):
    with profile(profile_memory=True) as profiler, record_function(MEASURED), CollectivesOnCopies():
        work()
    nodes = [node for node in profiler.profiler.kineto_results.experimental_event_tree() if node.name == MEASURED]
    events = []
    for node in nodes:
        nodes.extend(child for child in node.children if child.name != UNCOUNTED)
        if node.tag == _EventType.Allocation:
            events.append((node.start_time_ns, node.typed[1].ptr, node.typed[1].alloc_size))
    live, now, peak = {}, 0, 0
    for _, address, size in sorted(events):
        if size > 0:
            assert address not in live, "a block was freed unseen"
            live[address] = size
        now += size if size > 0 else -live.pop(address, 0)
        peak = max(peak, now)
    return peak
