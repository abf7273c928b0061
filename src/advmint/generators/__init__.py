"""Generators: their networks, training objectives, storage and export."""

from advmint.generators.export import export_generator
from advmint.generators.generator import Generator, load_generator
from advmint.generators.training import train_generator

__all__ = ["Generator", "export_generator", "load_generator", "train_generator"]
