"""Gradient sources, the parts that they are made of, and the one iterative loop."""

from advmint.gradients.context import Context, Source, gradient
from advmint.gradients.loop import Recipe
from advmint.gradients.sampling import Averaged, Transform

__all__ = ["Averaged", "Context", "Recipe", "Source", "Transform", "gradient"]
