from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from megarl.runtime.cpu.linear import linear


@pytest.mark.parametrize("rows", [(1,), (2,), (8,), (13,), (1, 5), (33,)])
@pytest.mark.parametrize("has_bias", [False, True])
def test_the_engines_linear_layer_is_torchs(rows, has_bias):
    torch.manual_seed(0)
    inputs = torch.randn(*rows, 2 * 515)[..., :515]
    weight = torch.randn(521, 515)
    bias = torch.randn(521) if has_bias else None
    got = linear(SimpleNamespace(cpu_linear=F.linear), inputs, weight, bias)
    assert got.is_contiguous()
    torch.testing.assert_close(got, F.linear(inputs, weight, bias), atol=1e-3, rtol=0)
