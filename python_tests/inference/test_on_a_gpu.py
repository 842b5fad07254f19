"""A saved model's answers on a GPU are the CPU's."""

import copy

import pytest
import torch
from torch.testing import assert_close

import fgvc_fast
from fgvc_fast.data.builtin import draw_bird

GPU = "cuda"

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("name", fgvc_fast.list_models())
def test_predictions_embeddings_and_explanations(tiny, name):
    def answers(model):
        (explanation,) = fgvc_fast.explain(model, birds[0], label="1")
        probabilities = [dict(each.top_k) for each in fgvc_fast.predict(model, birds)]
        return probabilities, fgvc_fast.embed(model, birds).features, explanation.maps, explanation.boxes

    model, birds = tiny(name), [draw_bird(species, 0) for species in range(3)]
    assert_close(answers(copy.deepcopy(model).to(GPU)), answers(model), rtol=1e-3, atol=1e-3)
