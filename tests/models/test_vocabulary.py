import pytest

from paracap.models.vocabulary import Vocabulary
from tests import tiny


@pytest.mark.parametrize(
    "text",
    [
        "the man's t-shirt isn't black/white.",
        'a sign says "stop" at 10:30, for $3.50 (or 1,000 cents).',
        "the dogs' bowls are red, blue, and green!",
        "there are 2, 3 or 4 birds; i'm not sure.",
    ],
)
def test_wordpiece_text_comes_back_with_its_spacing(build, text):
    vocabulary = build(decoder="bert").vocabulary
    assert vocabulary.decode(vocabulary.encode([text])[0]) == text


def test_a_learnt_vocabulary_spells_any_text_and_is_the_same_every_time():
    texts = [f"{text} {n}" for n in range(50) for text in tiny.TEXTS.values()]
    first, second = Vocabulary.train_bpe(texts, 300), Vocabulary.train_bpe(texts, 300)

    assert first.tokenizer.get_vocab() == second.tokenizer.get_vocab()
    assert first.decode(first.encode(["Un café, 猫 ."])[0]) == "Un café, 猫 ."


def test_text_that_spells_the_end_token_stays_text(build):
    vocabulary = build().vocabulary
    (tokens,) = vocabulary.encode(["a <|endoftext|> b"])
    assert tokens.count(vocabulary.eos_token_id) == 1
    assert vocabulary.decode(tokens) == "a <|endoftext|> b"
