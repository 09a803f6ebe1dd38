import unicodedata

import numpy as np
import pytest
from sacrebleu import corpus_chrf

from paracap.metrics.bootstrap import Measure, compute_p_value
from paracap.metrics.language import is_english
from paracap.metrics.scoring import score
from paracap.metrics.tokenizer import tokenize

pytestmark = pytest.mark.usefixtures("without_java")

# References, close texts, and unrelated ones.
CORPORA = {
    "zh": (
        "一只黑猫睡在沙发上。 两辆汽车停在路边。",
        "那只黑猫睡在沙发上。 三辆汽车停在路边。",
        "天气很好。 他们吃饭。",
    ),
    "ja": (
        "黒い猫がソファで寝ている。 車が二台止まっている。",
        "白い猫がソファで寝ている。 車が三台止まっている。",
        "空は青。 朝食の時間。",
    ),
}


@pytest.mark.parametrize("language", CORPORA)
def test_scripts_without_spaces_get_scores_that_tell_close_from_unrelated(language):
    references, close, unrelated = (texts.split() for texts in CORPORA[language])
    good, bad = (score(texts, [[text] for text in references]) for texts in (close, unrelated))
    for key in ("bleu1", "bleu4", "rouge_l", "cider", "chrf"):
        assert good.values[key] > 65 and bad.values[key] < 5, key
    assert [good.values[key] for key in ("meteor", "rouge1", "rouge2", "rougeLsum")] == [None] * 4
    assert "not_english" in good.notes_by_code


@pytest.mark.parametrize(
    ("text", "tokens"),
    [
        ("猫と「iPhone 15」。", "猫 と iphone 15"),
        ("ボール", "ボ ー ル"),
        ("วิ่ง", "วิ่ ง"),
        ("ஒரு நாய் ஓடுகிறது.", "ஒரு நாய் ஓடுகிறது"),
        ("कुत्ता दौड़ रहा है।", "कुत्ता दौड़ रहा है"),
        ("¿Qué?", "qué"),
    ],
)
def test_other_scripts_keep_their_letters_and_lose_their_punctuation(text, tokens):
    assert tokenize(text) == unicodedata.normalize("NFC", tokens)


def test_curly_quotes_score_as_straight_ones():
    assert score(["A man\u2019s hat."], [["A man's hat."]]).values["chrf"] == 100


def test_decomposed_accents_score_as_composed_ones():
    texts = ["Un café très animé en été", "Une forêt près du château gelé"]
    values = score([unicodedata.normalize("NFD", text) for text in texts], [[text] for text in texts]).values
    assert [values[key] for key in ("bleu4", "rouge_l", "chrf")] == pytest.approx([100] * 3)


@pytest.mark.parametrize(
    ("text", "english"),
    [
        ("a man in a café with a piñata", True),
        ("no_humans red_background circle", True),
        ("un chien court dans le jardin", False),
        ("een hond rent in het gras", False),
        ("seekor anjing sedang berlari dengan bola", False),
        ("собака бежит по траве", False),
    ],
)
def test_english_is_distinguished_from_other_languages(text, english):
    assert is_english([text]) is english


def test_chrf_is_sacrebleus_with_any_number_of_references():
    values = score(
        ["A dog runs.", "Two cats."], [["A dog is running.", "A brown dog."], ["Two cats sleep."]]
    ).values
    streams = [["A dog is running.", "Two cats sleep."], ["A brown dog.", "Two cats sleep."]]
    assert values["chrf"] == pytest.approx(corpus_chrf(["A dog runs.", "Two cats."], streams).score)


@pytest.mark.parametrize("images", [3, 6, 12])
def test_equal_systems_are_seldom_significantly_different_however_few_the_images(images):
    random = np.random.default_rng(images)
    pairs = (map(Measure.from_image_scores, random.exponential(size=(2, images))) for _ in range(150))
    assert (
        sum(compute_p_value(*pair) < 0.05 for pair in pairs) <= 13
    )  # 7.5 are expected, and 2.7 is the deviation.
