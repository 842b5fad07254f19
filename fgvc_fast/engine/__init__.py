"""Training and evaluation. Nothing here knows one method from another."""

from fgvc_fast.engine.result import Result
from fgvc_fast.engine.run import train

__all__ = ["Result", "train"]
