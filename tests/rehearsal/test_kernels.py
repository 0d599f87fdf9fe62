"""The Triton kernels of a training step: their results under the interpreter, and their compilation for sm_90.

The steps are whole, so that the kernels are those that training calls, with the arguments that it gives.
"""

import pytest
import torch

from tests.rehearsal import hopper, process, training
from tests.support import learn, oracle
from tests.training.test_gradients import compare

pytestmark = pytest.mark.slow
NARROW_SWIGLU = {"_fwd_kernel_mr", "_bwd_kernel_mr"}
WIDE_SWIGLU = {"_fwd_kernel", "_bwd_kernel", "_weighted_bwd_kernel"}  # above 1,024 columns
DELTA_RULE = {f"chunk_gated_delta_rule_{name}_blockdim64" for name in ("fwd_kernel_h", "bwd_kernel_dhu")}
MAMBA2 = {"chunk_fwd_kernel_h", "chunk_fwd_kernel_o", "chunk_bwd_kernel_dh", "chunk_bwd_kernel_dqkwg"}
EMBEDDING = {"_sort_tokens_kernel", "_partial_sums_kernel", "_long_run_sums_kernel"}
launched, tuned = set(), []


def use_the_kernels():
    from triton.runtime import Autotuner, KernelInterface

    hopper.stub_triton()
    training.start()
    from megatron.core.fusions import fused_embedding_wgrad

    from megarl.models import recurrence

    def first_configuration(tuner, arguments, prune=Autotuner.prune_configs):
        """Only a card can time them."""
        tuned.append(name_of(tuner))
        return prune(tuner, arguments)[:1]

    def launcher(kernel, grid, real=KernelInterface.__getitem__):
        launched.add(name_of(kernel))
        return real(kernel, grid)

    Autotuner.prune_configs, KernelInterface.__getitem__ = first_configuration, launcher
    import fla.ops.gated_delta_rule
    import fla.ops.simple_gla  # noqa: F401

    training.finish_imports()
    torch.Tensor.is_cuda = property(hopper.returning(True))
    fused_embedding_wgrad.MIN_TOKENS = 1  # it otherwise waits for thousands
    recurrence.has_kernel = hopper.returning(True)


class Counter(int):
    """A loop's variable. Compiled it is a tensor, but the interpreter leaves it a Python number, which has no `to`."""

    def to(self, dtype):
        return self


def use_the_interpreter():
    use_the_kernels()
    from fla.ops.common import chunk_delta_h, chunk_h
    from megatron.core.fusions import fused_embedding_wgrad

    for module in (chunk_delta_h, chunk_h, fused_embedding_wgrad):
        module.range = lambda *bounds: map(Counter, range(*bounds))


def name_of(kernel):
    return name_of(kernel.fn) if hasattr(kernel, "fn") else kernel.__name__


@pytest.fixture(scope="module")
def interpreting(tmp_path_factory):
    variables = {"TRITON_INTERPRET": "1", "FLA_TRIL_PRECISION": "tf32x3"}  # the interpreter has no bf16x3
    with process.node(tmp_path_factory.mktemp("node"), use_the_interpreter, **variables) as run:
        yield run


@pytest.fixture(scope="module")
def compiling(tmp_path_factory):
    with process.node(tmp_path_factory.mktemp("node"), use_the_kernels) as run:
        yield run


def samples():
    """A prompt and a response of more than one chunk, and a token that occurs more than ten times."""
    rows = learn.make_samples(groups=1, size=2, longest=4)
    rows[1] |= {"response_ids": list(range(66)), "logprobs": [-5.0] * 66}
    return [row | {"prompt_ids": [7] * 12 + list(range(55))} for row in rows]


LENGTHS = {"max_prompt_tokens": 80, "max_new_tokens": 80}
CASES = [("qwen3_5_moe", EMBEDDING | NARROW_SWIGLU | DELTA_RULE), ("glm4_moe", NARROW_SWIGLU | WIDE_SWIGLU)]
CASES.append(("nemotron_h", MAMBA2))
each_case = pytest.mark.parametrize(("family", "expected"), CASES, ids=[family for family, _ in CASES])


def small_model(model, family, head_size):
    shape = {"num_hidden_layers": 2, "max_position_embeddings": 256}
    if family == "glm4_moe":
        return model(family, moe_intermediate_size=1040, **shape)
    if family == "nemotron_h":
        shape |= {"n_groups": 2, "mamba_num_heads": 4, "ssm_state_size": head_size, "mamba_head_dim": head_size // 2}
        return model(family, hybrid_override_pattern="M*", **shape)
    shape |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
    shape |= {"linear_key_head_dim": head_size, "linear_value_head_dim": head_size}
    return model(family, layer_types=("linear_attention", "full_attention"), **shape)


def step(folder):
    return training.learn_here([samples()], model=folder, **LENGTHS), launched


@each_case
def test_a_step_under_the_interpreter_is_the_oracles(interpreting, model, family, expected):
    """In float32, since the interpreter has no bfloat16."""
    folder = small_model(model, family, head_size=16)
    outcome, kernels = interpreting(step, folder)
    assert expected <= kernels
    compare(outcome, oracle.Oracle(oracle.load(folder)), samples())


def tune_and_step(folder):
    from megarl.models import delta_net, mamba

    updater = learn.build({"model": folder, "dtype": "bfloat16"} | LENGTHS)
    model = updater.policy.model
    for recurrent in (delta_net, mamba):
        recurrent.autotune(model.arch, model.grid, model.dtype, trains=True)
    tuned.clear()
    learn.take_step(updater, samples())
    return launched, tuned


@each_case
def test_a_step_compiles_for_hopper_and_tunes_nothing(compiling, model, family, expected):
    """In bfloat16, with real head sizes. Tuning inside a step would keep other ranks waiting in a collective."""
    kernels, tuned_in_the_step = compiling(tune_and_step, small_model(model, family, head_size=128))
    assert expected <= kernels
    assert not tuned_in_the_step
