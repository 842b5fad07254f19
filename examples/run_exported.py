"""Classifies images with an exported model, using Pillow, NumPy and either ONNX Runtime or torch, but not fgvc_fast.

python examples/run_exported.py model.onnx a.jpg b.jpg
"""

import json
import sys

import numpy as np
from PIL import Image, ImageOps


def open_model(path):
    """A function from images [B, 3, size, size] to logits, and the file's header."""
    if path.endswith(".onnx"):
        import onnxruntime

        session = onnxruntime.InferenceSession(path)
        header = session.get_modelmeta().custom_metadata_map["fgvc_fast"]
        return lambda images: session.run(None, {"images": images})[0], json.loads(header)

    import torch

    files = {"fgvc_fast": ""}
    module = torch.export.load(path, extra_files=files).module()
    return lambda images: module(torch.from_numpy(images)).detach().numpy(), json.loads(files["fgvc_fast"])


def preprocess(path, image_size, resize_to, keep_aspect, mean, std):
    """An opaque 8-bit image as float32 [3, size, size]: resized, cropped at the centre and normalised."""
    image = ImageOps.exif_transpose(Image.open(path)).convert("RGB")
    size = [resize_to * side // min(image.size) if keep_aspect else resize_to for side in image.size]
    left, top = (round((side - image_size) / 2) for side in size)
    crop = image.resize(size, Image.Resampling.BILINEAR).crop((left, top, left + image_size, top + image_size))
    return ((np.asarray(crop) / 255 - mean) / std).transpose(2, 0, 1).astype(np.float32)


def classify(model_path, image_paths):
    """Each image's likeliest class and its probability."""
    model, header = open_model(model_path)
    logits = model(np.stack([preprocess(path, **header["preprocessing"]) for path in image_paths]))
    return [(header["classes"][row.argmax()], float(1 / np.exp(row - row.max()).sum())) for row in logits]


if __name__ == "__main__":
    for path, (label, probability) in zip(sys.argv[2:], classify(sys.argv[1], sys.argv[2:]), strict=True):
        print(f"{path}: {label} ({probability:.1%})")
