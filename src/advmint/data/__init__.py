"""Reading images and labels, and writing examples."""

from advmint.data.dataset import ImageSet
from advmint.data.layouts import as_image_set, open_data

__all__ = ["ImageSet", "as_image_set", "open_data"]
