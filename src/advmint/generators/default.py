"""Training the default generator: the pattern alone, then the pattern and its network together."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from advmint.errors import InputError, require_counts
from advmint.generators.pattern import ConditionedPattern, Pattern, network_dtype
from advmint.generators.setup import GeneratorObjective, Setup
from advmint.gradients.inner import Disruption
from advmint.tensors import even_norm, is_photograph
from advmint.training import Batch
from advmint.training.objective import decayed


def _tile_size(setup: Setup, tile: int | None) -> list[int]:
    require_counts(tile=tile)
    size = setup.data.shape[1:]
    if tile is None and not is_photograph(size):
        return list(size)
    return [min(side, tile or round(side / 4)) for side in size]


class UniversalObjective(GeneratorObjective):
    def __init__(
        self,
        setup: Setup,
        tile: int | None = None,
        layers: str | Sequence[str] | None = None,
        warp: float = 1.0,
    ) -> None:
        super().__init__(setup)
        if setup.recipe and (layers is not None or warp != 1):
            raise InputError("The options layers and warp belong to the default source, not to --source.")
        self.disruption = Disruption(
            tuple(layers.split(",") if isinstance(layers, str) else layers or ()) or None, warp
        )
        self.network = self.pattern = Pattern(setup.budget, setup.data.shape[0], _tile_size(setup, tile)).to(
            setup.device
        )
        self.adam("pattern", self.pattern.parameters(), betas=(0.5, 0.99))

    def step(self, batch: Batch) -> None:
        self.descend(self.loss(self.pattern(batch.images), batch), pattern=0.2 * decayed(batch.progress))

    def loss(self, examples: Tensor, batch: Batch) -> Tensor:
        """A stand-in whose gradient at the examples is the source's direction, negated."""
        context = self.context(batch)
        direction = (
            self.edited_gradient(examples, context)
            if self.setup.recipe
            else self.disruption(examples, context)
        )
        return -(examples * direction).sum() / len(examples)

    def extras(self) -> dict[str, Any]:
        layers = [self.disruption.layers or surrogate.layers.disruption for surrogate in self.surrogates]
        return {} if self.setup.recipe or self.setup.targeted else {"layers": layers}


class DefaultObjective(UniversalObjective):
    """The pattern comes first: trained together from scratch, the two settle on something far weaker."""

    def __init__(
        self,
        setup: Setup,
        tile: int | None = None,
        layers: str | Sequence[str] | None = None,
        warp: float = 1.0,
        width: int = 32,
        pattern_share: float = 0.1,
        rate: float = 1e-3,
        evenness: float = 0.0,
    ) -> None:
        super().__init__(setup, tile, layers, warp)
        require_counts(width=width)
        if not 0 < pattern_share < 1:
            raise InputError(f"pattern_share must lie between 0 and 1, not {pattern_share}.")
        self.pattern_share, self.rate, self.evenness = pattern_share, rate, evenness
        channels, *size = setup.data.shape
        stride, dilations = (4, (1, 1)) if is_photograph(size) else (2, (1, 2, 4))
        network = ConditionedPattern(
            setup.budget, channels, _tile_size(setup, tile), stride, width, dilations
        )
        network.dtype = network_dtype(setup.precision, setup.device, size)
        self.adam(
            "network",
            [w for name, w in network.to(setup.device).named_parameters() if name != "pattern.tile"],
            betas=(0.5, 0.99),
        )
        network.pattern = self.pattern
        self.network = self.conditioned = network

    def step(self, batch: Batch) -> None:
        if batch.progress < self.pattern_share:
            rate = 0.2 * decayed(batch.progress / self.pattern_share)
            self.descend(self.loss(self.pattern(batch.images), batch), pattern=rate)
            self.conditioned.first_tile.copy_(self.pattern.tile.detach())
            return
        if "conditioning" not in self.notes:
            self.notes["conditioning"] = torch.tensor(batch.step)
            # A saturated tanh would pass no gradient to the network.
            self.pattern.tile.detach().clamp_(-1.2, 1.2)
        pace = decayed((batch.progress - self.pattern_share) / (1 - self.pattern_share))
        loss = self.loss(examples := self.network(batch.images), batch)
        if self.evenness:
            loss = loss + self.evenness * even_norm(examples - batch.images).mean()
        self.descend(loss, pattern=0.03 * pace, network=self.rate * pace)
