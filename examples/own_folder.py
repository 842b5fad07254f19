"""Trains on a folder per class, then classifies new images and finds the training image most like each.

python examples/own_folder.py my_birds new_photos
"""

import argparse

import fgvc_fast

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="holds CLASS/IMAGE")
    parser.add_argument("photos", help="an image, or a folder of them")
    parser.add_argument("--backbone", default="resnet18.a1_in1k")
    parser.add_argument("--from_scratch", action="store_true", help="download no weights")
    parser.add_argument("--image_size", type=int, default=224)
    parser.add_argument("--epochs", type=int, default=6)
    arguments = parser.parse_args()

    result = fgvc_fast.train(
        model="cse",
        data=arguments.data,
        backbone=arguments.backbone,
        pretrained=not arguments.from_scratch,
        image_size=arguments.image_size,
        epochs=arguments.epochs,
    )
    print(f"top-1 on held-out images: {result.top1:.1f}%")

    model = fgvc_fast.load(result.checkpoint)
    gallery, photos = fgvc_fast.embed(model, arguments.data), fgvc_fast.embed(model, arguments.photos)
    nearest = fgvc_fast.ops.pairwise_distances(photos.features, gallery.features, metric="cosine").argmin(1)
    for prediction, row in zip(fgvc_fast.predict(model, photos.paths), nearest.tolist(), strict=True):
        print(f"{prediction.path}: {prediction.label} ({prediction.probability:.0%}), most like {gallery.paths[row]}")
