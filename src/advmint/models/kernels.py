"""Faster CPU kernels for the layers of a frozen copy. They give the input's gradient and no other."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from advmint.models.rewrites import is_plain
from advmint.tensors import cells_to_pixels

_WORTH_PACKING = 2**13  # Weights. Below this, a call through Python costs more than it saves.
_FEW_POSITIONS, _CALLS_BEFORE_PACKING = 2048, 3
_NO_ACTIVATION = ("none", (), "")


class _Linear(Protocol):
    def apply(self, inputs: Tensor) -> Tensor: ...

    def transposed(self, gradient: Tensor, size: Sequence[int]) -> Tensor: ...


class _Through(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, layer: _Linear) -> Tensor:
        context.layer, context.size = layer, inputs.shape[2:]
        return layer.apply(inputs)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return context.layer.transposed(gradient, context.size), None


def _forward(layer: _Linear) -> Callable[[Tensor], Tensor]:
    return lambda inputs: _Through.apply(inputs, layer) if inputs.requires_grad else layer.apply(inputs)


class _Weight:
    """PyTorch lays a weight out for oneDNN at every call. Where that cost shows, the result is kept."""

    def __init__(self, plain: Tensor, reorder: Callable[..., Tensor]) -> None:
        self.current, self.reorder, self.small_calls = plain, reorder, 0

    def for_call(self, inputs: Tensor, geometry: Sequence[Any]) -> Tensor:
        # It is a second copy, which a probe or a few large batches do not repay.
        if self.small_calls < _CALLS_BEFORE_PACKING and inputs.numel() < _FEW_POSITIONS * inputs.shape[1]:
            self.small_calls += 1
            if self.small_calls == _CALLS_BEFORE_PACKING:
                self.current = self.reorder(self.current, *geometry, inputs.shape)
        return self.current


class _Packed:
    """A convolution sent straight to oneDNN."""

    def __init__(
        self,
        weight: Tensor,
        bias: Tensor | None = None,
        padding: Sequence[int] = (0, 0),
        stride: Sequence[int] = (1, 1),
        dilation: Sequence[int] = (1, 1),
    ) -> None:
        self.bias, self.dtype, self.kernel = bias, weight.dtype, weight.shape[2:]
        self.padding, self.stride, self.dilation = padding, stride, dilation
        self.onwards = _Weight(weight, torch.ops.mkldnn._reorder_convolution_weight)
        self.back = _Weight(weight, torch.ops.mkldnn._reorder_convolution_transpose_weight)

    def apply(self, inputs: Tensor) -> Tensor:
        geometry = (self.padding, self.stride, self.dilation, 1)
        return torch.ops.mkldnn._convolution_pointwise.default(
            inputs.to(self.dtype),
            self.onwards.for_call(inputs, geometry),
            self.bias,
            *geometry,
            *_NO_ACTIVATION,
        )

    def transposed(self, gradient: Tensor, size: Sequence[int]) -> Tensor:
        axes = zip(size, self.kernel, self.padding, self.stride, self.dilation, strict=True)
        unread = [(side + 2 * pad - gap * (taps - 1) - 1) % step for side, taps, pad, step, gap in axes]
        geometry = (self.padding, unread, self.stride, self.dilation, 1)
        return torch.ops.mkldnn._convolution_transpose_pointwise.default(
            gradient, self.back.for_call(gradient, geometry), None, *geometry, *_NO_ACTIVATION
        )


class _Stem:
    """A convolution on an image, with a faster input gradient.

    CPU kernels work on 16 channels at once and an image has 1 or 3. So the gradient is computed in square
    cells, whose pixels are the channels of one ordinary convolution.
    """

    def __init__(self, conv: Any) -> None:
        self.weight, self.bias = conv.weight, conv.bias
        self.stride, self.padding = conv.stride[0], conv.padding[0]
        spare = -conv.kernel_size[0] % self.stride
        phases = F.pixel_unshuffle(F.pad(conv.weight, (0, spare, 0, spare)), self.stride)
        flipped = phases.flip(2, 3).transpose(0, 1)
        # A stride gives the cells. Without one, each pixel of a cell gets a shifted copy of the kernel.
        self.leap = leap = 1 if self.stride > 1 else math.isqrt(16 // conv.in_channels)
        shifts = [(x, leap - 1 - x, y, leap - 1 - y) for y in range(leap) for x in range(leap)]
        flipped = torch.stack([F.pad(flipped, shift) for shift in shifts], 1).flatten(0, 1)
        self.flipped = flipped.contiguous(memory_format=torch.channels_last)

    @staticmethod
    def suits(conv: Any) -> bool:
        square = all(down == across for down, across in (conv.kernel_size, conv.padding, conv.stride))
        return square and conv.in_channels <= 3 and conv.dilation == (1, 1)

    def apply(self, inputs: Tensor) -> Tensor:
        return F.conv2d(inputs, self.weight, self.bias, self.stride, self.padding)

    def transposed(self, gradient: Tensor, size: Sequence[int]) -> Tensor:
        cells = F.conv2d(gradient, self.flipped, stride=self.leap, padding=self.flipped.shape[-1] - 1)
        start = self.padding + self.leap - 1
        pixels = cells_to_pixels(cells, self.stride * self.leap)[..., start:, start:]
        # This crops the padding, and adds zeros for any last pixels that no kernel reached.
        return F.pad(pixels, (0, size[1] - pixels.shape[3], 0, size[0] - pixels.shape[2]))


def _dense(linear: Any) -> Callable[[Tensor], Tensor]:
    """As a convolution, since on many CPUs oneDNN is twice as fast as the BLAS in use."""
    convolve = _forward(_Packed(linear.weight[:, :, None, None], linear.bias))

    def forward(inputs: Tensor) -> Tensor:
        if not inputs.numel():  # As for an expert that no token chose.
            return F.linear(inputs, linear.weight, linear.bias)
        row = inputs.reshape(1, 1, -1, inputs.shape[-1]).permute(0, 3, 1, 2)
        return convolve(row).permute(0, 2, 3, 1).reshape(*inputs.shape[:-1], -1)

    return forward


def use_cpu_kernels(module: nn.Module, dtype: torch.dtype, layout: torch.memory_format) -> None:
    """Each layer keeps its class and attributes, which the model's own code may read."""
    features = torch.cpu.get_capabilities()
    needed = {torch.float32: "avx2", torch.bfloat16: "avx512_bf16"}.get(dtype)
    packable = torch.backends.mkldnn.is_available() and needed and features.get(needed)
    part: Any
    for part in module.modules():
        dense, conv = is_plain(part, nn.Linear), is_plain(part, nn.Conv2d)
        if not (dense or conv) or "forward" in vars(part):
            continue
        pack = packable and part.weight.numel() >= _WORTH_PACKING
        if dense and pack:
            part.forward = _dense(part)
        elif conv and (part.groups, part.padding_mode, type(part.padding)) == (1, "zeros", tuple):
            if _Stem.suits(part):
                part.forward = _forward(_Stem(part))
            elif pack and layout == torch.channels_last:
                part.forward = _forward(
                    _Packed(part.weight, part.bias, part.padding, part.stride, part.dilation)
                )
