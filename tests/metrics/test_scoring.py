import json
import logging
import random

import numpy as np
import pytest
from pycocoevalcap.bleu.bleu import Bleu
from pycocoevalcap.cider.cider import Cider
from pycocoevalcap.rouge.rouge import Rouge

from paracap.common.errors import UserError
from paracap.config.data import SourceSettings
from paracap.evaluation.caption_files import pair_predictions, read_predictions, read_references
from paracap.metrics.labels import GROUNDED, LABELS, format_scores
from paracap.metrics.scoring import paired_difference, score

PROTOCOL = ["bleu1", "bleu2", "bleu3", "bleu4", "rouge_l", "cider"]


def assert_equals_toolkit(scores, predictions, references):
    texts = dict(enumerate(references)), {image: [text] for image, text in enumerate(predictions)}
    cider, per_image = Cider().compute_score(*texts)
    expected = [*Bleu().compute_score(*texts, verbose=0)[0], Rouge().compute_score(*texts)[0], cider]
    assert [scores.values[key] for key in PROTOCOL] == pytest.approx(100 * np.array(expected), abs=1e-9)
    assert scores.per_image_cider == pytest.approx(100 * per_image, abs=1e-9)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(("images", "shortest", "longest"), [(30, 0, 14), (1, 3, 9), (9, 1, 2), (4, 60, 90)])
def test_equals_the_toolkit(corpus, seed, images, shortest, longest):
    texts = corpus(seed, images, shortest, longest)
    assert_equals_toolkit(score(*texts, full=False), *texts)


def test_equals_the_toolkit_on_raw_text(toolkit_tokenize):
    predictions = ["A 3 1/2 inch nail (rusty).", "The man's dog can't swim!", "?"]
    references = ["A nail, 3 1/2 inch long.", "This dog cannot swim; the man's can.", "Two birds."]
    scores = score(predictions, [[text] for text in references], full=False)
    tokens = toolkit_tokenize(predictions + references)
    assert_equals_toolkit(scores, tokens[:3], [[text] for text in tokens[3:]])


@pytest.mark.parametrize("name", ["coco-fakecap", "stanford-test", "stanford-val"])
def test_reproduces_published_scores(shared, name):
    files = tuple(shared / f"scores/{name}.{kind}.json" for kind in ("predictions", "references"))
    settings = SourceSettings()
    outputs, _ = pair_predictions(
        read_predictions(files[0], settings, None), read_references(files[1], settings), files
    )
    values = score([one.text for one in outputs], [one.references for one in outputs], full=False).values
    published = json.loads((shared / "scores/published.json").read_bytes())[name]
    expected = [100 * published[key] for key in ("Bleu_1", "Bleu_2", "Bleu_3", "Bleu_4", "ROUGE_L", "CIDEr")]
    assert [values[key] for key in PROTOCOL] == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize("line_break", ["\r", "\r\n", "\f", "\v", "\x85", "\u2028", "\u2029"])
def test_a_line_break_does_not_shift_later_texts_to_other_images(corpus, line_break):
    predictions, references = corpus(0, shortest=4)
    broken = [predictions[0].replace(" ", line_break), *predictions[1:]]
    broken_references = [[text.replace(" ", line_break) for text in references[0]], *references[1:]]
    assert_equals_toolkit(score(broken, broken_references, full=False), predictions, references)


def test_wordless_texts_score_zero_and_are_named(without_java):
    scores = score(["", "..."], [["a dog"], ["a cat", "!"]])
    assert [scores.values[key] for key in ("bleu1", "bleu4", "cider", "rouge1", "mean_length")] == [0] * 5
    assert "Predictions with no words: 2 of 2." in scores.notes
    assert any(note.startswith("References with no words: 1.") for note in scores.notes)


def test_one_image_has_no_cider_and_no_intervals(without_java):
    scores = score(["a dog"], [["a dog"]])
    assert (scores.values["cider"], scores.intervals) == (0, {})
    assert "on one image" in scores.notes[0]


def test_describes_length_variety_and_repetition():
    predictions = ["A dog, a dog, a dog.", "Two red cats", "two red cats!", "Hi"]
    values = score(
        predictions, [["one", "one two"], ["one"], ["one"], ["one two three four five"]], full=False
    ).values
    assert (values["mean_length"], values["reference_length"], values["distinct"]) == (13 / 4, 2, 75)
    assert values["repeated_trigrams"] == pytest.approx(100 * 2 / 6)


def test_summary_rouge_takes_the_best_reference_and_splits_sentences(without_java, monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [])
    values = score(["Dogs run. Cats sleep."], [["A bird.", "Cats sleep. Dogs run."]]).values
    assert [values[key] for key in ("rouge1", "rouge2", "rougeLsum")] == pytest.approx([100, 200 / 3, 100])
    assert values["rouge_l"] == pytest.approx(50)
    assert not logging.root.handlers


def test_the_quick_form_leaves_out_the_slow_parts(corpus, without_java):
    quick, full = score(*corpus(0), full=False), score(*corpus(0))
    assert full.values.keys() - quick.values.keys() == {"meteor", "chrf", "rouge1", "rouge2", "rougeLsum"}
    assert quick.values.items() <= full.values.items()
    assert (quick.intervals, quick.notes) == ({}, [])
    assert {*full.values, "cut_off", *GROUNDED} == LABELS.keys()


@pytest.mark.parametrize(
    ("predictions", "references", "cause"),
    [
        ([], [], "no references"),
        (["a"], [["a"], ["b"]], "there are 1 for 2"),
        (["a"], [[]], "one or more references"),
        (["a dog"], ["a dog"], "a list of"),
    ],
)
def test_refuses_misshapen_input(predictions, references, cause):
    with pytest.raises(UserError, match=cause):
        score(predictions, references)


def test_intervals_are_repeatable_and_match_the_standard_error(corpus, without_java):
    scores = score(*corpus(0, images=300))
    assert scores.intervals == score(*corpus(0, images=300)).intervals
    assert list(scores.intervals) == PROTOCOL
    assert all(low < scores.values[key] < high for key, (low, high) in scores.intervals.items())
    low, high = scores.intervals["cider"]
    assert high - low == pytest.approx(2 * 1.96 * np.std(scores.per_image_cider) / 300**0.5, rel=0.1)


def test_bleu_intervals_match_rescoring_resampled_images(corpus, without_java):
    images, chance = list(zip(*corpus(0, images=40), strict=True)), random.Random(0)
    resamples = (zip(*chance.choices(images, k=40), strict=True) for _ in range(300))
    rescored = [score(*resample, full=False).values["bleu2"] for resample in resamples]
    interval = score(*corpus(0, images=40)).intervals["bleu2"]
    assert interval == pytest.approx(np.percentile(rescored, [2.5, 97.5]), abs=np.std(rescored) / 2)


def test_pairing_finds_a_gain_that_separate_intervals_hide(corpus, without_java):
    worse, references = corpus(0, images=300)
    better = [group[0] for group in references[:10]] + worse[10:]
    gain = paired_difference(better, worse, references)["rouge_l"]
    high, low = score(better, references), score(worse, references)
    assert high.intervals["rouge_l"][0] < low.intervals["rouge_l"][1]
    assert gain.difference == pytest.approx(high.values["rouge_l"] - low.values["rouge_l"])
    assert 0 < gain.interval[0] < gain.difference < gain.interval[1]
    assert gain.p_value < 0.01
    assert paired_difference(worse, better, references)["rouge_l"].p_value == gain.p_value


def test_a_system_does_not_differ_from_itself(corpus):
    predictions, references = corpus(0)
    results = paired_difference(predictions, predictions, references)
    assert list(results) == PROTOCOL
    assert {(each.difference, each.interval, each.p_value) for each in results.values()} == {(0, (0, 0), 1)}


def test_two_systems_with_no_matching_4_gram_tie_on_bleu_4():
    references = [["a brown dog runs on the grass"]] * 8
    results = paired_difference(["a brown dog sleeps here"] * 8, ["some dog sleeps here now"] * 8, references)
    assert results["bleu3"].p_value < 0.01
    assert results["bleu4"].p_value == 1


def test_a_paired_test_needs_several_images():
    with pytest.raises(UserError, match="at least two"):
        paired_difference(["a dog"], ["a cat"], [["a dog"]])


def test_the_table_lines_up_and_names_what_is_missing():
    assert format_scores({"cider": 101.234, "meteor": None, "bleu4": 9}, {"cider": (99, 103.5)}) == (
        "Metric     Value  95% interval\n"
        "BLEU-4      9.00\n"
        "METEOR         -  not computed\n"
        "CIDEr-D   101.23  99.00 to 103.50"
    )
