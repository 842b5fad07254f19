"""Write a model as an ONNX or torch.export file that runs without fgvc_fast."""

import logging
import sys

import jsonargparse

from fgvc_fast.text import printable


def add_arguments(parser: jsonargparse.ArgumentParser) -> None:
    parser.add_argument("model", help="A saved model, or the folder of its run.")
    parser.add_argument("out", help="The file to write: NAME.onnx, or NAME.pt2 for torch.export.")


def run(model: str, out: str) -> int:
    from fgvc_fast.inference import ExportError, export
    from fgvc_fast.models import load

    logging.getLogger("onnxscript").setLevel(logging.ERROR)  # it warns of every optimisation that it skips
    try:
        difference = export(load(model), out)
    except ExportError as error:
        print(f"error: {printable(error)}", file=sys.stderr)
        return 1
    print(f"saved {printable(out)}; its logits match the original's, with a relative difference of {difference:.0e}")
    return 0
