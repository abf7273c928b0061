"""Square Attack (Andriushchenko et al. 2020): random search that needs scores and no gradients."""

import math
from bisect import bisect_left
from dataclasses import dataclass

import torch
from torch import Tensor

from advmint.gradients.context import Context
from advmint.randomness import Draws
from advmint.tensors import l2_norm, per_image, unit_length

_HALVINGS = (10, 50, 200, 500, 1000, 2000, 4000, 6000, 8000)  # Of the square's area, per 10,000 queries.


@dataclass(frozen=True)
class Square:
    steps: int = 5000
    """Queries per image."""
    area: float = 0.8

    @torch.no_grad()
    def __call__(self, context: Context) -> Tensor:
        result, rows = context.clean.clone(), torch.arange(len(context), device=context.clean.device)
        channels, _, width = result.shape[1:]
        logits = context.logits(result)
        won, lead = context.is_success(logits), torch.full_like(logits[:, 0], -torch.inf)
        stripes = context.streams.fork("stripes").signs(channels, 1, width).expand_as(result)
        change = stripes * context.budget.per_pixel(result)
        for step in range(self.steps):
            if won.any():
                rows, change, lead, context = rows[~won], change[~won], lead[~won], context.take(~won)
            if not len(rows):
                break
            proposal = self._redrawn(change, context, step) if step else change
            images = context.finish(context.clean + proposal)
            logits = context.logits(images)
            new_lead, won = context.lead(logits), context.is_success(logits)
            # Ties are taken, so that the search can cross the plateaus of a model that rounds.
            better = (new_lead >= lead) | won
            change, lead = (
                torch.where(per_image(better, change), proposal, change),
                torch.maximum(lead, new_lead),
            )
            result[rows[better]] = images[better]
        return result

    def _redrawn(self, change: Tensor, context: Context, step: int) -> Tensor:
        draws, (channels, height, width) = context.streams.fork(step), change.shape[1:]
        share = self.area / 2 ** bisect_left(_HALVINGS, step * 10_000 // self.steps)
        side = max(1, min(round(math.sqrt(share * height * width)), height - 1, width - 1))
        window, signs = _window(draws, side, height, width), draws.signs(channels, 1, 1)
        if context.budget.norm == "linf":
            proposal = torch.where(window, signs * context.budget.radius, change)
            # A square that changes nothing would waste the query.
            same = (proposal == change).flatten(1).all(1)
            return torch.where(per_image(same, change) & window, -proposal, proposal)
        # In L2, a second window gives its share of the budget to the first.
        freed = window | _window(draws, side, height, width)
        fresh = unit_length(unit_length(window * signs) + unit_length(window * change))
        return change * ~freed + fresh * l2_norm(change * freed)


def _window(draws: Draws, side: int, height: int, width: int) -> Tensor:
    def span(length: int) -> Tensor:
        offset = torch.arange(length, device=draws.device) - draws.integers(length - side + 1, 1)
        return (offset >= 0) & (offset < side)

    return span(height)[:, None, :, None] & span(width)[:, None, None, :]
