import io

import pytest
import torch
import torch.nn.functional as F
from classifier_fixtures import read_emoji
from PIL import Image
from synthetic_data import write_files

import din_cocoa
from din_cocoa import prototypes
from din_cocoa.classifier import open_set

ANIMALS = ["camel", "elephant", "penguin"]


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


def test_prototypes_separate_learned_classes_from_novel_ones_whatever_the_names():
    means, text = torch.randn(40, 256) / 2, F.normalize(torch.randn(5, 256), dim=1)
    labels = torch.arange(200) % 5
    images = prototypes.Prototypes(5, [256])
    images.add([means[labels] + torch.randn(200, 256)], labels)
    fitted = prototypes.fit(folds := prototypes.Folds(images, text))

    def compute_confidences(labels, background_score, calibration):
        views = [means[labels] + torch.randn(len(labels), 256)]
        probabilities = fitted.logits(views, text).softmax(1)
        scores = torch.full_like(probabilities, background_score)
        components = fitted.compute_components(views, text)
        arguments = (probabilities, scores, components, torch.arange(5), fitted, calibration)
        return open_set.compute_confidences(*arguments).amax(1)

    novel, calibration = 5 + torch.arange(350) % 35, open_set.fit_calibration(folds, fitted)
    assert (compute_confidences(novel, 1, open_set.Calibration()) >= 0.9).float().mean() > 0.1
    assert (compute_confidences(novel, 1, calibration) >= 0.9).float().mean() < 0.05
    assert compute_confidences(labels, 0.01, open_set.Calibration()).mean() < 0.02
    assert compute_confidences(labels, 0.01, calibration).mean() > 0.9


@pytest.mark.pretrained
def test_a_backbone_sees_the_whole_frame(tmp_path, cache):
    for name in ANIMALS:
        frame = Image.new("RGB", (1280, 720), "white")
        frame.paste(Image.open(io.BytesIO(read_emoji(name)[0])).resize((280, 280)), (0, 300))
        (tmp_path / name).mkdir()
        frame.save(tmp_path / name / "0.bmp")
    assert din_cocoa.evaluate("ViT-B/32", tmp_path, cache=cache).accuracy == 1


@pytest.mark.pretrained
@pytest.mark.parametrize("names", [ANIMALS, ["Milo", "Milo", "Milo"], ["Luna", "Milo", "Otto"]])
def test_unrelated_images_get_low_confidences_and_easy_ones_high(tmp_path, cache, names):
    for name, animal in zip(names, ANIMALS, strict=True):
        files = {f"{animal}{i}.webp": content for i, content in enumerate(read_emoji(animal))}
        write_files(tmp_path / "known" / name, files)
    objects = ("guitar", "pizza", "tractor", "key", "umbrella")
    unrelated = [Image.open(io.BytesIO(read_emoji(name)[0])) for name in objects]
    din_cocoa.learn(tmp_path / "model", tmp_path / "known", "ViT-B/32", cache=cache)
    classifier = din_cocoa.Classifier(tmp_path / "model", cache=cache)
    known = sorted(x.confidences[0] for x in classifier.predict(tmp_path / "known"))
    others = [
        x.confidences[0] for x in classifier.predict([*unrelated, Image.new("RGB", (64, 48))])
    ]
    assert max(others) < 0.7 and known[len(known) // 3] > 0.9
