import random
import shutil

import pytest

WORDS = ["a", "the", "dog", "dogs", "man", "red", "big", "large", "runs", "running", "on", "in", "grass"]


@pytest.fixture
def java():
    if not shutil.which("java"):
        pytest.skip("no Java")


@pytest.fixture
def toolkit_tokenize(java):
    """The COCO toolkit's tokenizer, over a list of texts."""
    from pycocoevalcap.tokenizer.ptbtokenizer import PTBTokenizer

    return lambda texts: PTBTokenizer().tokenize({0: [{"caption": text} for text in texts]})[0]


@pytest.fixture
def corpus():
    """Random (predictions, references) that are already tokens, over so few words that much matches."""

    def make(seed, images=30, shortest=1, longest=14):
        chance = random.Random(seed)

        def make_text():
            return " ".join(chance.choices(WORDS, k=chance.randint(shortest, longest)))

        references = [[make_text() for _ in range(chance.randint(1, 5))] for _ in range(images)]
        return [make_text() for _ in range(images)], references

    return make
