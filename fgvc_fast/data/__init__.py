"""Data sets, from files on disk to batches of uint8 images."""

from fgvc_fast.data.dataset import DataSet, Sample
from fgvc_fast.data.decode import read_image, upright_rgb
from fgvc_fast.data.folders import find_images
from fgvc_fast.data.images import ImageSet, Request
from fgvc_fast.data.readers import list_dataset, read_dataset
from fgvc_fast.data.sampler import EpochSampler
from fgvc_fast.data.transforms import Preprocessing

__all__ = [
    "DataSet",
    "EpochSampler",
    "ImageSet",
    "Preprocessing",
    "Request",
    "Sample",
    "find_images",
    "list_dataset",
    "read_dataset",
    "read_image",
    "upright_rgb",
]
