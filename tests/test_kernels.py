"""The tuned path's own kernels, against PyTorch's layers."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from advmint.models.attention import UnfusedAttention
from advmint.models.kernels import use_cpu_kernels
from advmint.models.rewrites import frozen_copy


def assert_same_function(layer, batches):
    fast = frozen_copy(layer)
    use_cpu_kernels(fast, torch.float32, torch.channels_last)
    for inputs in batches * 4:  # The weights change their layout after a few calls.
        ours, theirs = fast(inputs.requires_grad_()), layer(inputs)
        slope = torch.randn(theirs.shape)
        assert torch.allclose(ours, theirs, atol=1e-4)
        assert torch.allclose(
            *(torch.autograd.grad(out, inputs, slope)[0] for out in (ours, theirs)), atol=1e-4
        )


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


@given(pairs(1, 3), pairs(1, 3), pairs(0, 3), pairs(1, 2), pairs(5, 12), st.booleans())
def test_a_packed_convolution_at_any_geometry_and_changing_sizes(
    kernel, stride, padding, dilation, size, bias
):
    layer = nn.Conv2d(96, 90, kernel, stride, padding, dilation, bias=bias)
    assert_same_function(layer, [torch.randn(2, 96, *size), torch.randn(1, 96, size[0] + 1, size[1] + 2)])


@settings(max_examples=100)
@given(st.integers(1, 7), st.integers(1, 5), st.integers(0, 3), pairs(7, 12), st.integers(1, 3))
def test_a_stem_at_any_geometry(kernel, stride, padding, size, channels):
    assert_same_function(nn.Conv2d(channels, 8, kernel, stride, padding), [torch.randn(2, channels, *size)])


@pytest.mark.parametrize("leading", [(), (0,), (3,), (2, 5), (2, 3, 4)])
def test_a_packed_linear_layer_takes_any_leading_dimensions(leading):
    assert_same_function(nn.Linear(130, 70), [torch.randn(*leading, 130)])


@pytest.mark.parametrize(
    ("options", "unfused"),
    [({}, True), ({"scale": 0.7}, True), ({"is_causal": True}, False), ({"attn_mask": torch.eye(5)}, False)],
)
def test_unfused_attention_is_attention(options, unfused):
    parts = torch.randn(3, 2, 4, 5, 8)
    with UnfusedAttention() as mode:
        ours = nn.functional.scaled_dot_product_attention(*parts, **options)
    assert torch.allclose(ours, nn.functional.scaled_dot_product_attention(*parts, **options), atol=1e-5)
    assert mode.used == unfused
