"""The figures in docs/grounding.md. They download the judge's models: make test args="-m real -s"."""

import csv
import json
from random import Random

import numpy as np
import pytest

from paracap import Judge

pytestmark = pytest.mark.real


@pytest.fixture
def flickr(shared):
    texts = shared / "flickr8k/Flickr8k_text"
    captions = dict(line.split("\t") for line in (texts / "Flickr8k.token.txt").read_text().splitlines())
    return texts, shared / "flickr8k/Flicker8k_Dataset", captions


def compute_tau_c(a, b):
    """Stuart's form of Kendall's tau, x100."""
    a, b, levels = np.array(a), np.array(b), len(set(b))
    agreement = sum((np.sign(a - x) * np.sign(b - y)).sum() for x, y in zip(a, b, strict=True))
    return 100 * agreement * levels / (len(a) ** 2 * (levels - 1))


def test_the_judge_agrees_with_flickr8ks_experts(flickr):
    texts, photos, captions = flickr
    rows = []
    for photo, caption, *ratings in map(
        str.split, (texts / "ExpertAnnotations.txt").read_text().splitlines()
    ):
        references = [captions[f"{photo}#{n}"] for n in range(5)]
        if captions[caption] not in references:
            rows += [(photos / photo, captions[caption], references, int(rating)) for rating in ratings]
    *judge_inputs, ratings = map(list, zip(*rows, strict=True))
    found = {key: compute_tau_c(values, ratings) for key, values in Judge().score(*judge_inputs).items()}
    print(len(rows) // 3, "pairs:", found)
    assert found["image_match"] >= 53.5 and found["reference_match"] >= 58


def test_an_audit_finds_swapped_captions(cli, flickr, tmp_path):
    texts, photos, captions = flickr
    names, random = (texts / "Flickr_8k.testImages.txt").read_text().split(), Random(0)
    swapped = random.sample(names, 50)
    source = {name: name for name in names} | dict(zip(swapped, swapped[1:] + swapped[:1], strict=True))
    rows = [
        {"image": str(photos / name), "text": captions[f"{source[name]}#{random.randrange(5)}"]}
        for name in names
    ]
    (tmp_path / "data.json").write_text(json.dumps(rows))
    assert cli("audit", tmp_path / "data.json", "--output", tmp_path / "audit.csv").code == 0
    worst = [f"{row['id']}.jpg" for row in csv.DictReader((tmp_path / "audit.csv").open())][:70]
    print(found := len(set(worst) & set(swapped)), "of 50")
    assert found >= 0.95 * 50
