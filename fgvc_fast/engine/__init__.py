"""Training and evaluation. Nothing here knows one method from another."""

from fgvc_fast.engine.evaluation import Evaluation, evaluate
from fgvc_fast.engine.result import Result
from fgvc_fast.engine.run import train

__all__ = ["Evaluation", "Result", "evaluate", "train"]
