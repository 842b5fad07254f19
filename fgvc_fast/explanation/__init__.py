"""Why a model answered as it did: its evidence drawn on the photograph."""

from fgvc_fast.explanation.explanations import Explanation, explain, iter_explanations

__all__ = ["Explanation", "explain", "iter_explanations"]
