import io
import itertools
from dataclasses import replace

import pytest
import torch
from PIL import Image, ImageSequence

import fgvc_fast
from fgvc_fast.data import ImageSet, Request, Sample, read_image
from fgvc_fast.validation import InputError


def probabilities(model, predictions):
    return torch.tensor([[dict(each.top_k)[name] for name in model.classes] for each in predictions])


def evaluation_batch(model, paths):
    images = ImageSet([Sample(path, 0) for path in paths], model.preprocessing)
    ((batch, _),) = images.batches([Request(range(len(paths)))])
    return batch


@pytest.mark.parametrize("keep_aspect", [False, True])
def test_the_model_sees_the_pixels_that_evaluation_gives_it(model, photos, keep_aspect):
    model.preprocessing = replace(model.preprocessing, keep_aspect=keep_aspect)
    photos.append(photos[0].with_name("large.jpg"))
    read_image(photos[0]).resize((1200, 900)).save(photos[-1])
    seen = []
    model.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    fgvc_fast.predict(model, photos)
    torch.testing.assert_close(seen[0], evaluation_batch(model, photos), rtol=0, atol=1e-6)  # a grey level is 8e-3


@pytest.mark.parametrize("name", fgvc_fast.list_models())
def test_results_are_the_models_own_whatever_the_batch_size_and_mode(tiny, name, photos, device):
    model = tiny(name).eval()
    with torch.no_grad():
        batch = evaluation_batch(model, photos)
        expected, features = model(batch).softmax(1), model.features(batch)
    model.to(device).train().backbone.eval()
    modes = [module.training for module in model.modules()]
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        for batch_size in (1, 3):
            predictions = fgvc_fast.predict(model, photos, batch_size=batch_size)
            torch.testing.assert_close(probabilities(model, predictions), expected)
        embeddings = fgvc_fast.embed(model, photos, batch_size=2)
    torch.testing.assert_close(embeddings.features, features, rtol=1e-4, atol=1e-5)
    assert [module.training for module in model.modules()] == modes


def test_a_record_lists_the_best_classes_first_and_ties_in_order(model, photos):
    model.classifier.weight.data.zero_()
    model.classifier.bias.data = torch.tensor([1.0, 3, 2, 3, 1]).log()
    (prediction,) = fgvc_fast.predict(model, photos[0], top_k=3)
    assert [label for label, _ in prediction.top_k] == [model.classes[index] for index in (1, 3, 2)]
    assert [candidate.probability for candidate in prediction.top_k] == pytest.approx([0.3, 0.3, 0.2])
    assert (prediction.label, prediction.probability) == prediction.top_k[0]
    assert (prediction.path, prediction.error) == (photos[0], None)
    assert len(fgvc_fast.predict(model, photos[0], top_k=99)[0].top_k) == 5


def test_files_folders_and_pictures_mix(model, photos):
    predictions = fgvc_fast.predict(model, [photos[0].parent, str(photos[1]), read_image(photos[2])], batch_size=1)
    assert [each.path for each in predictions] == [*photos, photos[1], None]
    assert [each.top_k for each in predictions[5:]] == [each.top_k for each in predictions[1:3]]
    assert fgvc_fast.predict(model, []) == []


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "P", "I;16"])
def test_an_opened_image_gives_what_its_file_gives(model, photos, mode):
    picture, exif = read_image(photos[0]), Image.Exif()
    exif[0x0112] = 6  # turned by a quarter
    picture = picture.convert("L").convert("I").point(lambda x: x * 257) if mode == "I;16" else picture
    picture = picture.convert(mode)
    if mode == "RGBA":
        picture.putalpha(100)
    picture.save("turned.png", exif=exif)
    with Image.open("turned.png") as opened:
        from_file, from_memory = fgvc_fast.predict(model, ["turned.png", opened], batch_size=1)
        assert (opened.mode, opened.size) == (mode, picture.size)
    assert from_memory.top_k == from_file.top_k


def test_frames_that_share_one_object_are_told_apart(model, photos):
    frames = [read_image(path).resize((80, 80)) for path in photos]
    frames[0].save("film.tif", save_all=True, append_images=frames[1:])
    with Image.open("film.tif") as film:
        assert fgvc_fast.predict(model, ImageSequence.Iterator(film)) == fgvc_fast.predict(model, frames)


def test_a_stream_is_read_at_most_a_batch_ahead_and_the_mode_is_kept_meanwhile(model, photos):
    drawn = itertools.count()
    stream = fgvc_fast.iter_predictions(model.train(), (photos[0] for _ in drawn), batch_size=3)
    assert next(stream).path == photos[0]
    assert next(drawn) <= 6
    assert model.training
    assert torch.is_grad_enabled()


@pytest.mark.parametrize("batch_size", [1, 16])
def test_unreadable_images_are_named_and_the_rest_keep_their_places(model, photos, caplog, batch_size):
    photos[1].write_bytes(photos[1].read_bytes()[:900])
    images = [photos[0], photos[1], "gone.jpg", Image.open(io.BytesIO(photos[1].read_bytes())), photos[2]]
    first, *failed, last = fgvc_fast.predict(model, images, batch_size=batch_size)
    assert [first, last] == fgvc_fast.predict(model, [photos[0], photos[2]], batch_size=batch_size)
    assert [(each.label, each.probability, each.top_k) for each in failed] == [(None, None, [])] * 3
    assert caplog.messages == [each.error for each in failed]
    assert "b.JPG" in failed[0].error
    assert "gone.jpg" in failed[1].error

    embeddings = fgvc_fast.embed(model, images, batch_size=batch_size)
    assert embeddings.paths == [photos[0], photos[2]]
    assert embeddings.errors == {position: each.error for position, each in enumerate(failed, 1)}
    assert len(embeddings.features) == 2


def test_a_tensor_is_refused(model):
    with pytest.raises(InputError, match="a PIL image, got Tensor"):
        fgvc_fast.predict(model, torch.zeros(1, 3, 64, 64))


def test_running_out_of_memory_names_the_setting_to_change(model, photos):
    model.forward = lambda _: torch.empty(2**60, dtype=torch.uint8)
    with pytest.raises(MemoryError, match="lower batch_size"):
        fgvc_fast.predict(model, photos)


def test_a_broken_model_gives_no_answer(model, photos):
    model.classifier.bias.data[2] = torch.nan
    with pytest.raises(FloatingPointError, match="not finite"):
        fgvc_fast.predict(model, photos)
