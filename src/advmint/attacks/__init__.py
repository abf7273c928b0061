"""Attacks by name: recipes on the iterative loop, and the minimal-norm and query attacks."""

from advmint.attacks.attack import Attack, make_attack

__all__ = ["Attack", "make_attack"]
