import json
import random

import pytest

from paracap.metrics.tokenizer import tokenize

EXAMPLES = {
    "A man's dog isn't here.": "a man 's dog is n't here",
    "They cannot, won't and aren\u2019t gonna!": "they can not wo n't and are n't gon na",
    "The dogs' \u201cred\u201d T-shirt -- it's 3.5mm...": "the dogs red t-shirt it 's 3.5 mm",
    "Two trees.The sky (blue) is clear": "two trees.the sky -lrb- blue -rrb- is clear",
    "Mr. Lee on Main St. at 10:30 a.m.": "mr. lee on main st. at 10:30 a.m.",
    "Bus No. 5 says no. Plan B. The end": "bus no. 5 says no plan b the end",
    "B&W and/or b&w, 3 1/2 o'clock": "b&w and/or b & w 3\xa01/2 o'clock",
    "<unk> <|endoftext|> **Caf\xe9** \U0001f600 \ufffd": "<unk> < | endoftext | > ** caf\xe9 **",
    "$5, \xa35 or 50%?!": "$ 5 # 5 or 50 % ?!",
    " ... ": "",
}
FRAGMENTS = [
    *("a", "A", "The", "man", "red", "St", "no", "etc", "U.S", "s", "n't", "'s", "'re", "cannot", "x-ray"),
    *("3", "10", "2020", "1.5", "caf\xe9", "<unk>", "</s>", "...", "--", ". ", ", ", "www.site.com", ".jpg"),
    *".,'\"-!?:;()/&*#$%_[]<>=+@`\u2019\u201c\u201d\u2014\u2026\ufffd\U0001f600",
    *" " * 25,
]


@pytest.mark.parametrize(("text", "tokens"), EXAMPLES.items())
def test_gives_the_protocols_tokens(text, tokens):
    assert tokenize(text) == tokens


def test_the_examples_are_what_java_gives(toolkit_tokenize):
    assert toolkit_tokenize(list(EXAMPLES)) == list(EXAMPLES.values())


def test_agrees_with_java_on_garbled_text(toolkit_tokenize):
    chance = random.Random(0)
    texts = ["The " + "".join(chance.choices(FRAGMENTS, k=8)) + " end" for _ in range(3000)]
    texts = [" ".join(text.split()) for text in texts]
    assert [tokenize(text) for text in texts] == toolkit_tokenize(texts)


def test_agrees_with_java_on_real_text(shared, toolkit_tokenize):
    paragraphs = json.loads((shared / "stanford-text/paragraphs_v1.json").read_bytes())
    coco = json.loads((shared / "coco-text/captions_val2017.json").read_bytes())["annotations"]
    flickr = (shared / "flickr8k/Flickr8k_text/Flickr8k.token.txt").read_text("utf-8").splitlines()
    texts = [row["paragraph"] for row in paragraphs] + [row["caption"] for row in coco]
    texts = [" ".join(text.split()) for text in texts + [line.split("\t")[1] for line in flickr]]
    assert [tokenize(text) for text in texts] == toolkit_tokenize(texts)
