"""From a trained model to answers: predictions, embeddings, and files for other runtimes."""

from fgvc_fast.inference.agreement import ExportError
from fgvc_fast.inference.embeddings import Embeddings, embed
from fgvc_fast.inference.exporting import export
from fgvc_fast.inference.predictions import Candidate, Prediction, iter_predictions, predict
from fgvc_fast.models.modes import evaluating

__all__ = [
    "Candidate",
    "Embeddings",
    "ExportError",
    "Prediction",
    "embed",
    "evaluating",
    "export",
    "iter_predictions",
    "predict",
]
