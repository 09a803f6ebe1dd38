import sys

import pytest
from pycocoevalcap.meteor.meteor import Meteor

from paracap.metrics.scoring import score
from paracap.metrics.tokenizer import tokenize

ODD = [
    ("", "a dog"),
    ("a dog", "..."),
    ("A red dog runs.", "a red dog runs"),
    ("one ||| two\r\nEVAL ||| three", "one two\u2028three"),
    ('<a b="|||"> dog', "a dog"),
    ("a dog " * 60, "a dog on a mat " * 10),
    ("3 1/2 \u4e2d\u6587 \ud83d", "3 1/2 \u4e2d\u6587"),
]


def test_equals_the_toolkit_even_on_odd_text(java, corpus):
    toolkit = Meteor()  # Made first, so that the two programs load side by side.
    predictions, references = corpus(0)
    predictions += [prediction for prediction, _ in ODD]
    references += [[reference] for _, reference in ODD]
    scores = score(predictions, references)
    expected, _ = toolkit.compute_score(
        {image: [tokenize(text) for text in group] for image, group in enumerate(references)},
        {image: [tokenize(text)] for image, text in enumerate(predictions)},
    )
    assert scores.values["meteor"] == pytest.approx(100 * expected)
    assert scores.intervals["meteor"][0] < scores.values["meteor"] < scores.intervals["meteor"][1]


def assert_not_computed(texts, hint):
    scores = score(*texts)
    assert scores.values["meteor"] is None
    assert "meteor" not in scores.intervals
    (note,) = scores.notes
    assert note.startswith("METEOR was not computed") and hint in note


def test_without_java_the_fix_is_named(corpus, without_java):
    assert_not_computed(corpus(0), "Install Java")


def test_without_the_extra_the_fix_is_named(corpus, monkeypatch):
    monkeypatch.setitem(sys.modules, "pycocoevalcap", None)
    assert_not_computed(corpus(0), "pip install 'pycocoevalcap")


def test_a_failing_java_costs_only_meteor(corpus, without_java, tmp_path):
    (tmp_path / "java").write_text("#!/bin/sh\necho 'No room for the heap' >&2\nexit 1\n")
    (tmp_path / "java").chmod(0o755)
    assert_not_computed(corpus(0), "No room for the heap")
