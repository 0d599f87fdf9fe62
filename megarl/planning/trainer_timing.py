"""How long a model's passes and its update take."""

import math
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from megarl.config.process_grid import ProcessGrid
from megarl.config.root_config import ResolvedConfig
from megarl.families.architecture import Architecture
from megarl.families.blocks import Block
from megarl.families.feed_forwards import Experts, Mlp
from megarl.families.lora_weights import adapter_weights
from megarl.planning.estimate import Hardware, item_size
from megarl.planning.gpu_specs import ACTIVATION_PASSES, ATTENTION_SHARE, Speeds
from megarl.planning.links import Links
from megarl.planning.shard_sizes import block_kinds, carried_width, elements, trainer_grid
from megarl.planning.workload import Workload
from megarl.runtime.tp_parts import wanted_parts
from megarl.training.logprobs import KEPT_LOGITS

# Host overheads of a forward pass, counted in operations started from Python.
TRAINER_BLOCK = 60  # a block, with the code around it
ROUTING = 60  # what routing and dispatch add to a block of experts
ADAPTER = 10  # what LoRA adds to a fused projection
HEAD_PASSES = 5  # how often a forward pass reads or writes each logit
SCORE_BYTES = 12  # for a score in a tile: it is written and read in float32, and so is its probability in bfloat16
OPTIMIZER_BYTES = 36  # for a parameter: its gradient's norm, the update, and the copy to the working weights


class Seconds(NamedTuple):
    """Of one block, over all micro-batches of an update."""

    forward: float
    backward: float


class Adapters(NamedTuple):
    """A block's LoRA adapters, with a rank's elements for one token."""

    projections: float
    collectives: float
    inputs: float
    outputs: float
    multiplies: float


@cache
def _adapters(arch: Architecture, block: Block, tp: int) -> Adapters:
    """One adapter serves each fused projection, and multiplies by the ranks of all of its adapted parts.

    An expert's sees a token once for each of the token's experts, at its whole hidden width, and sends nothing.
    """
    found = []
    for weight in block.weights() if arch.lora else ():
        assert arch.lora
        if weight.expert or not (halves := adapter_weights(arch.lora, weight)):
            continue
        ranks = sum(rows for _, rows in halves[0].parts)
        inputs = weight.cols / tp
        outputs = sum(rows for _, rows in weight.parts) / tp
        if isinstance(block, Experts) and weight.expert == 0:
            inputs *= block.per_token * (1 if weight.cut == "cols" else tp)
            outputs *= block.per_token * (tp if weight.cut == "cols" else 1)
        found.append(Adapters(1, int(weight.expert is None), inputs, outputs, ranks * (inputs + outputs)))
    return Adapters(*(sum(one[column] for one in found) for column in range(len(Adapters._fields))))


@cache
def _output_multiplies(block: Block) -> int:
    """Returns those of the block's last projection, for one token over all ranks."""
    return sum(weight.cols * block.hidden for weight in block.weights() if weight.cut == "cols")


@dataclass
class TrainerTiming:
    """The time of one model. On a GPU, the host's work and some collectives run beside the kernels."""

    arch: Architecture
    config: ResolvedConfig
    grid: ProcessGrid
    hardware: Hardware
    speeds: Speeds
    work: Workload
    batch_tokens: float  # of a full micro-batch

    def __post_init__(self) -> None:
        grid = self.grid = trainer_grid(self.grid)
        self.size = item_size(self.config)
        self.on_gpu = bool(self.hardware.gpu_bytes)
        self.links = Links(self.speeds, self.hardware.gpus_per_node)
        self.share = self.work.trained_share / self.config.updates_per_step / grid.dp  # of the step, in a rank's update
        self.tokens = self.share * self.work.tokens
        self.count = max(1, math.ceil(self.tokens / self.batch_tokens))  # of micro-batches
        if grid.pp > 1:
            self.count = max(self.count, min(2 * grid.pp, math.floor(self.share * self.work.prompts)))
        self.layers = max(grid.chunk_layers(self.arch.layers))
        self.stage_share = self.layers * grid.virtual_stages / self.arch.layers
        self.blocks = [(self._block(block), self._operations(block), n) for block, n in block_kinds(self.arch)]

    def forward_pass(self) -> float:
        """Returns the seconds of a step's pass without gradients."""
        return self.config.updates_per_step * self._pipelined(self._stage(1, 0), training=False)

    def training_pass(self, updates_followed: float) -> float:
        """Returns the seconds of a step's pass with gradients, and of its updates.

        Another pass comes straight after the share `updates_followed` of them.
        """
        forwards = 1 + self.config.recomputed(self.layers) / self.layers
        seconds = self._pipelined(self._stage(forwards, 1), training=True)
        last_backward = self._stage(forwards - 1, 1) / self.count
        next_forward = updates_followed * self._stage(1, 0) / self.count / self.grid.virtual_stages
        return self.config.updates_per_step * (seconds + self._update(last_backward, next_forward))

    def _beside(self, first: float, second: float) -> float:
        """Returns the seconds of two kinds of work that a GPU does at once. A CPU has only its cores for both."""
        return max(first, second) if self.on_gpu else first + second

    def _stage(self, forwards: float, backwards: int) -> float:
        """Returns the seconds of the deepest stage's blocks, going forward and backward so many times."""
        kernels = sum(n * (forwards * each.forward + backwards * each.backward) for each, _, n in self.blocks)
        operations = (forwards + 2 * backwards) * self.count * sum(n * each for _, each, n in self.blocks)
        held = elements(self.arch, self.grid, self.grid.pp - 1)
        read = (forwards + backwards * self._backward_products) * held.weights * self.size
        # A gradient is added to its float32 buffer. That of experts is first written by their grouped product.
        added = backwards * (8 * held.trained + 2 * self.size * held.trained_experts)
        kernels = kernels * self.stage_share + self.count * (read + added) / self.speeds.memory
        return self._beside(kernels, operations * self.stage_share * self.speeds.operation)

    @property
    def _backward_products(self) -> int:
        """For the input's gradient and, unless it is frozen, the weight's."""
        return 1 if self.arch.lora else 2

    def _pipelined(self, stage_seconds: float, training: bool) -> float:
        """Returns an update's seconds in the stage with the head, plus the longest micro-batch's bubble."""
        arch = self.arch
        grid = self.grid
        cut = grid.tp * grid.cp
        if grid.pp > 1:
            sent = self.tokens / self.count / cut * (arch.hidden + carried_width(arch, grid.tp) / 2) * self.size
            stage_seconds += self.count * (1 + training) * grid.virtual_stages * self.links.send(grid.stage_size, sent)
        logits = 0.0 if arch.value_head else self.share * self.work.samples * self.work.new_tokens * arch.vocab / cut
        again = 1.0 if arch.logit_cap else max(0.0, 1 - KEPT_LOGITS * self.count / max(1, logits))
        products = 1 + training * (self._backward_products + again)
        head = logits * (2 * arch.hidden * products / self.speeds.matmul)
        head += logits * (1 + training) * HEAD_PASSES * 4 / self.speeds.memory
        longest = min(1, max(1 / self.count, (self.work.prompt_tokens + self.work.lengths[-1]) / max(1, self.tokens)))
        return stage_seconds * (1 + (grid.pp - 1) / grid.virtual_stages * float(longest)) + head

    def _operations(self, block: Block) -> float:
        adapters = _adapters(self.arch, block, self.grid.tp).projections
        return TRAINER_BLOCK + ROUTING * isinstance(block, Experts) + ADAPTER * adapters

    def _block(self, block: Block) -> Seconds:
        """Returns the seconds of a block's kernels and collectives."""
        grid = self.grid
        speeds = self.speeds
        tokens = self.tokens / grid.cp
        element = tokens * self.size / speeds.memory  # to read or write one for each token
        products = 2 * block.multiplies * tokens / grid.tp / speeds.matmul
        pairs = self.share * self.work.pairs(getattr(block, "window", None)) if block.pair_multiplies else 0
        attention = 2 * block.pair_multiplies * pairs / (grid.tp * grid.cp) / ATTENTION_SHARE / speeds.matmul
        attention += SCORE_BYTES * block.tiled_heads * pairs / (grid.tp * grid.cp) / speeds.memory
        # Rows are sorted for the experts and back, and with --ep both before and after their journey. Backward only
        # retraces that, while any other activation is read again beside its gradient.
        rows = 4 * block.per_token * block.expert_hidden if isinstance(block, Experts) else 0
        sorting = ACTIVATION_PASSES * rows * element * (1 if grid.ep > 1 else 0.5)
        moving = ACTIVATION_PASSES * (block.activations(grid.tp) - rows + 2.5 * block.hidden / grid.tp) * element
        both_ways = sorting + self.count * self._all_to_alls(block)
        adapters = self._adapter_seconds(block, element)
        tensor = self._tensor_collectives(block)
        return Seconds(
            products + attention + moving + both_ways + adapters.forward + tensor.forward,
            self._backward_products * products
            + (2.5 * attention + 2 * moving + both_ways + adapters.backward + tensor.backward),
        )

    def _adapter_seconds(self, block: Block, element: float) -> Seconds:
        """An adapter's products are so narrow that their time is mostly that of reading and writing the wide side.

        Forward, it reads the input, writes an output, and adds that to the projection's. Backward, it reads the
        output's gradient twice and the input once, writes a gradient of the input, and adds that to the projection's.
        """
        adapters = _adapters(self.arch, block, self.grid.tp)
        products = 2 * adapters.multiplies * self.tokens / self.grid.cp / self.speeds.matmul
        messages = self.count * adapters.collectives * self.links.gather(self.grid.tp, 1, 0.0)
        return Seconds(
            products + messages + (adapters.inputs + 4 * adapters.outputs) * element,
            2 * products + messages + (5 * adapters.inputs + 2 * adapters.outputs) * element,
        )

    def _tensor_collectives(self, block: Block) -> Seconds:
        """Returns the seconds of tensor parallelism's collectives that no product hides.

        A block gathers its input and scatters its output, and backward does the reverse. A trained first projection
        also gathers its input again, and has a whole product beside each of its two collectives.
        """
        grid = self.grid
        tokens = self.tokens / self.count / grid.cp
        if block.has_whole_projections:
            return Seconds(0.0, 0.0)
        if grid.tp == 1 or isinstance(block, Experts):
            width = block.hidden
            if isinstance(block, Experts) and grid.ep > 1:
                width = block.per_token * block.expert_hidden
            both = 2 * self.count * self.links.gather(grid.tp, 1, tokens * width * self.size)
            return Seconds(both, both)

        def exposed(multiplies: float, parts: int, hidden_share: float) -> float:
            collective = parts * self.links.gather(grid.tp, 1, tokens * block.hidden * self.size / parts)
            product = hidden_share * 2 * multiplies * tokens / self.speeds.matmul
            return self.count * (self._beside(collective, product) - product)

        def in_parts(multiplies: float) -> float:
            """One part has no product beside it. A wide layer is not cut if its rows would have to be reordered."""
            reorders = self.arch.lora or not isinstance(block, Mlp)
            is_cut = self.config.tp_overlap and not (reorders and multiplies > block.hidden**2)
            parts = wanted_parts(int(tokens), block.hidden) if is_cut else 1
            return max(exposed(multiplies, parts, 0) / parts, exposed(multiplies, parts, (parts - 1) / parts))

        last = _output_multiplies(block) / grid.tp
        first = block.multiplies / grid.tp - last
        first_backward = in_parts(first) if self.arch.lora else 2 * exposed(first, 1, 1)
        return Seconds(in_parts(first) + in_parts(last), in_parts(last) + first_backward)

    def _all_to_alls(self, block: Block) -> float:
        """Returns the seconds of context and expert parallelism's exchanges, in one micro-batch and one direction."""
        grid = self.grid
        row = self.tokens / self.count / grid.cp * self.size
        seconds = 0.0
        if exchanged := block.exchanged(grid.tp, grid.cp):
            seconds += 3 * self.links.all_to_all(grid.cp, grid.tp, row * exchanged / 3)
        if isinstance(block, Experts):
            routed = block.per_token * block.expert_hidden
            seconds += 2 * self.links.all_to_all(grid.ep, grid.tp, row * routed / grid.tp)
            seconds += 2 * self.links.all_to_all(grid.ep, grid.tp, 0.0)  # the counts and the routing weights
        return seconds

    def _update(self, last_backward: float, next_forward: float) -> float:
        """Returns the seconds to clear and sum the gradients, step the optimizer and gather the new weights.

        The gradients are summed during the last micro-batch's backward. The host optimizer runs beside its copies, the
        gathering of the weights and the next pass's first forward.
        """
        arch = self.arch
        grid = self.grid
        speeds = self.speeds
        held = max(elements(arch, grid, stage) for stage in {0, grid.pp - 1})

        def among_copies(item_bytes: int) -> float:
            dense = self.links.gather(grid.copies, grid.tp, float(item_bytes * (held.trained - held.trained_experts)))
            if not held.trained_experts:
                return dense
            experts = float(item_bytes * held.trained_experts)
            return dense + self.links.gather(grid.copies // grid.ep, grid.tp * grid.ep, experts)

        seconds = 4 * held.trained / speeds.memory
        seconds += self._beside(among_copies(4), last_backward) - last_backward
        if arch.tied and not arch.lora and grid.pp > 1:
            seconds += self.links.send(grid.size // 2, 4 * arch.vocab * arch.hidden / grid.tp)
        gathering = among_copies(self.size)
        if self.config.optimizer_offload == "off":
            return seconds + held.optimized * OPTIMIZER_BYTES / speeds.memory + gathering
        on_host = held.optimized * max(1 / speeds.host_optimizer, (4 + self.size) / speeds.host_copy)
        stepping = self._beside(on_host, gathering) if grid.pp == 1 else on_host + gathering  # in one bucket
        return seconds + self._beside(stepping, next_forward) - next_forward
