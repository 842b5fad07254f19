import pytest

import fgvc_fast

TINY = {
    "transfg": {"backbone": "test_vit"},
    "trs_deit": {"backbone": "test_vit"},
    "baran": {"backbone": "resnet14t", "cardinality": 2, "group_width": 4, "resnext29": True, "channels": 16},
}


@pytest.fixture
def tiny():
    """Builds a model with 5 classes on a very small backbone with random weights."""

    def build(name, num_classes=5, **options):
        options = {"backbone": "test_resnet", "image_size": 64, **TINY.get(name, {}), **options}
        model = fgvc_fast.create_model(name, num_classes, pretrained=False, **options)
        # Residual branches and new gates start at zero, which would hide the layers behind them from the tests.
        for parameter in model.parameters():
            if not parameter.any():
                parameter.data.normal_(std=0.2)
        return model

    return build
