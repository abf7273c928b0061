"""A private, frozen copy of a module, and rewrites that make it faster without changing its function."""

import copy
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def frozen_copy(module: nn.Module) -> nn.Module:
    """It shares weight memory with the original, so rewrites replace tensors and never write to them."""
    shared = {
        id(weight): nn.Parameter(weight.detach(), requires_grad=False) for weight in module.parameters()
    }
    private = copy.deepcopy(module, shared)
    for part in private.modules():
        part.training = False
    return private


def _set(module: nn.Module, name: str, value: Tensor) -> None:
    setattr(module, name, nn.Parameter(value, requires_grad=False))


def _is_plain(module: nn.Module, kind: type[nn.Module]) -> bool:
    """Of this kind, with its own forward and its own weight, which parametrised layers lack."""
    return type(module) is kind and "weight" in dict(module.named_parameters(recurse=False))


def replace_parts(module: nn.Module, replacement: Callable[[nn.Module], nn.Module | None]) -> None:
    for parent in list(module.modules()):
        for name, part in list(parent.named_children()):
            if (new := replacement(part)) is not None:
                setattr(parent, name, new.eval())


def fold_batch_norms(module: nn.Module, run: Callable[[], object]) -> None:
    """Fold each BatchNorm into the convolution that feeds it. One call of `run` shows which that is."""
    made: dict[int, tuple[nn.Module, Tensor]] = {}
    feeder: dict[nn.Module, Any] = {}
    calls: Counter[nn.Module] = Counter()

    def watch(part: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        calls[part] += 1
        if isinstance(part, nn.Conv2d):
            made[id(output)] = part, output
        elif id(inputs[0]) in made:
            feeder[part] = made[id(inputs[0])][0]

    kinds = (nn.Conv2d, nn.BatchNorm2d)
    hooks = [part.register_forward_hook(watch) for part in module.modules() if isinstance(part, kinds)]
    try:
        run()
    finally:
        for hook in hooks:
            hook.remove()
    uses = Counter(feeder.values())

    def folded(norm: Any) -> nn.Module | None:
        conv = feeder.get(norm)
        with_activation = type(norm).__name__ == "BatchNormAct2d"  # timm's
        if conv is None or max(calls[norm], calls[conv], uses[conv]) > 1 or norm.running_var is None:
            return None
        if not (with_activation or type(norm) is nn.BatchNorm2d):
            return None
        if not (_is_plain(conv, nn.Conv2d) or type(conv).__name__ == "Conv2dSame"):
            return None
        scale = (norm.running_var + norm.eps).rsqrt() * (norm.weight if norm.affine else 1)
        bias = ((0 if conv.bias is None else conv.bias) - norm.running_mean) * scale
        _set(conv, "weight", conv.weight * scale.view(-1, 1, 1, 1))
        _set(conv, "bias", bias + norm.bias if norm.affine else bias)
        return norm.act if with_activation else nn.Identity()

    replace_parts(module, folded)


class _StemBackward(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, images: Tensor, stem: "_Stem") -> Tensor:
        context.stem, context.size = stem, images.shape[2:]
        return stem.conv(images)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        stem, (height, width) = context.stem, context.size
        phases = F.conv2d(gradient.to(stem.flipped.dtype), stem.flipped, padding=stem.flipped.shape[-1] - 1)
        start = stem.conv.padding[0]
        pixels = F.pixel_shuffle(phases, 2)[..., start : start + height, start : start + width]
        return pixels, None


class _Stem(nn.Module):
    """A stride-2 convolution on an image, with a faster input gradient.

    CPU kernels work on 16 channels at once and an image has 3. Computing the gradient's four pixel phases
    as channels of one ordinary convolution fills 12.
    """

    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__()
        self.conv = conv
        phases = F.pixel_unshuffle(F.pad(conv.weight, (0, 1, 0, 1)), 2)
        flipped = phases.flip(2, 3).transpose(0, 1).contiguous(memory_format=torch.channels_last)
        self.flipped = nn.Parameter(flipped, requires_grad=False)

    def forward(self, images: Tensor) -> Tensor:
        return _StemBackward.apply(images, self) if images.requires_grad else self.conv(images)


class _DenseAsConv(nn.Module):
    """A float32 linear layer sent through oneDNN, which on many CPUs is twice as fast as the BLAS in use."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.weight, self.bias = linear.weight, linear.bias

    def forward(self, inputs: Tensor) -> Tensor:
        if inputs.ndim < 3:
            return F.linear(inputs, self.weight, self.bias)
        tokens = inputs.reshape(len(inputs), -1, 1, inputs.shape[-1]).permute(0, 3, 1, 2)
        outputs = F.conv2d(tokens, self.weight[:, :, None, None], self.bias)
        return outputs.permute(0, 2, 3, 1).reshape(*inputs.shape[:-1], -1)


def use_cpu_kernels(module: nn.Module, dtype: torch.dtype) -> None:
    def faster(part: Any) -> nn.Module | None:
        if _is_plain(part, nn.Linear) and dtype == torch.float32 and part.weight.numel() >= 2**15:
            return _DenseAsConv(part)
        if not _is_plain(part, nn.Conv2d) or part.in_channels > 3 or part.padding_mode != "zeros":
            return None
        side, pad = part.kernel_size[0], part.padding[0]
        usual = (part.stride, part.dilation, part.groups, part.kernel_size) == (
            (2, 2),
            (1, 1),
            1,
            (side, side),
        )
        return _Stem(part) if usual and side % 2 and part.padding == (pad, pad) else None

    replace_parts(module, faster)


def cast_weights(module: nn.Module, dtype: torch.dtype, layout: torch.memory_format) -> None:
    """Convert, once, the weights that autocast would convert at every call."""
    for part in module.modules():
        if _is_plain(part, nn.Conv2d) or _is_plain(part, nn.Linear):
            for name, weight in list(part.named_parameters(recurse=False)):
                _set(
                    part,
                    name,
                    weight.to(dtype, memory_format=layout if weight.ndim == 4 else torch.preserve_format),
                )
