"""Scoring examples, checking the scores, and the report."""

from advmint.evaluation.report import Report
from advmint.evaluation.tensors import evaluate

__all__ = ["Report", "evaluate"]
