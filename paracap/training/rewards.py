"""The rewards of self-critical training: callables with weights, as in TRL."""

import logging
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import batched
from pathlib import Path

import numpy as np
import torch

from paracap.common.errors import UserError
from paracap.config.recipe import Recipe
from paracap.data.images import read_image
from paracap.data.records import Record, Split
from paracap.engine.protocol import Caption
from paracap.engine.sentences import split_sentences
from paracap.evaluation.judge import Judge
from paracap.evaluation.objects import ObjectLists
from paracap.metrics.bleu import compute_bleu
from paracap.metrics.chair import Findings, match_objects
from paracap.metrics.cider import Cider, compute_length_penalty
from paracap.metrics.ngrams import Comparison
from paracap.metrics.reward import END, CiderReward
from paracap.metrics.tokenizer import tokenize

logger = logging.getLogger(__name__)

SENTENCE_END = " STOP"  # Tokens are in lower case, so no text can spell this one.
SYNTAX_WORD_COUNT = 100


@dataclass(frozen=True)
class Samples:
    """The captions sampled for a batch: the same number for each record, in the records' order."""

    records: Sequence[Record]
    captions: Sequence[Caption]

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.records), len(self.captions) // len(self.records)

    @property
    def groups(self) -> list[tuple[Record, tuple[Caption, ...]]]:
        return list(zip(self.records, batched(self.captions, self.shape[1], strict=True), strict=True))

    @property
    def image_indices(self) -> np.ndarray:
        return np.repeat(np.arange(self.shape[0]), self.shape[1])


type RewardFunction = Callable[[Samples], np.ndarray]
"""Returns an array of `Samples.shape`, with NaN in the rows of images that it does not apply to."""


@dataclass(frozen=True)
class Reward:
    name: str
    weight: float
    function: RewardFunction


def build_rewards(recipe: Recipe, train: Split, instance_files: Sequence[Path]) -> list[Reward]:
    """Build the rewards that have a weight in `recipe.rewards`, with statistics from `train`."""
    objects = ObjectLists(recipe.objects, instance_files)
    factories: dict[str, Callable[[], RewardFunction]] = {
        "cider": lambda: CaptionCiderReward(train),
        "paragraph_cider": lambda: ParagraphCiderReward(train),
        "bleu": lambda: compute_bleu_reward,
        "syntax": lambda: SyntaxReward(train),
        "objects": lambda: _build_object_reward("objects", recipe, train, objects),
        "absent_objects": lambda: _build_object_reward("absent_objects", recipe, train, objects),
        "image_match": ImageMatchReward,
    }
    return [Reward(name, weight, factories[name]()) for name, weight in recipe.rewards.items() if weight]


class CaptionCiderReward:
    """CIDEr-D with the training set's document frequencies, and the end of a text counted as a word."""

    def __init__(self, train: Split):
        self.cider = CiderReward(record.texts for record in train)

    def __call__(self, samples: Samples) -> np.ndarray:
        texts = [[caption.text for caption in captions] for _, captions in samples.groups]
        finished = [[caption.finished for caption in captions] for _, captions in samples.groups]
        return self.cider(texts, finished, [record.texts for record in samples.records])


class ParagraphCiderReward:
    """CIDEr-D for long texts with one reference.

    The end of each sentence counts as a word, so that a fragment such as "The water is very and." matches
    fewer n-grams than a sentence. The length penalty is the mean over all training references: that of the
    image's own reference is near 0 for most samples, which leaves those images without a gradient.
    """

    def __init__(self, train: Split):
        references = [[_tokenize_sentences(text) + END for text in record.texts] for record in train]
        self.cider = Cider(references)
        self.length_counts = np.bincount([_count_words(text) for group in references for text in group])

    def __call__(self, samples: Samples) -> np.ndarray:
        texts = [_tokenize_sentences(c.text) + (END if c.finished else "") for c in samples.captions]
        references = [[_tokenize_sentences(text) + END for text in r.texts] for r in samples.records]
        similarity = self.cider.compute_similarity(Comparison(texts, references, samples.image_indices))
        gaps = np.subtract.outer(list(map(_count_words, texts)), np.arange(len(self.length_counts)))
        penalty = np.average(compute_length_penalty(gaps), axis=1, weights=self.length_counts)
        return (similarity * penalty).reshape(samples.shape)


@lru_cache(maxsize=4096)  # Several rewards tokenize the same batch.
def _tokenize_sentences(text: str) -> str:
    sentences, remainder = split_sentences(text)
    return " ".join([*(tokenize(sentence) + SENTENCE_END for sentence in sentences), tokenize(remainder)])


def _count_words(tokenized: str) -> int:
    return len(tokenized.replace(SENTENCE_END, "").removesuffix(END).split())


def compute_bleu_reward(samples: Samples) -> np.ndarray:
    """Return each text's BLEU-4, with add-one smoothing and the end of each sentence counted as a word.

    Matches are divided by the reference's length where that is greater, in place of the brevity penalty.
    """
    texts = [_tokenize_sentences(caption.text) for caption in samples.captions]
    references = [list(map(_tokenize_sentences, record.texts)) for record in samples.records]
    rows = compute_bleu(Comparison(texts, references, samples.image_indices))["bleu4"].rows
    reference_lengths, matches, ngram_counts = rows[:, 1:2], rows[:, 2::2], rows[:, 3::2]
    precisions = (matches + 1) / (np.maximum(ngram_counts, reference_lengths) + 1)
    return (precisions.prod(1) ** 0.25).reshape(samples.shape)


class SyntaxReward:
    """Minus the share of a text's 4-grams that occur less than twice in the training texts.

    Punctuation counts, and all but the most frequent words are masked. So "is very and ." is penalized, and
    a rare noun in an ordinary construction is not.
    """

    def __init__(self, train: Split):
        texts = [self._split_words(text) for record in train for text in record.texts]
        frequencies = Counter(word for text in texts for word in text)
        self.frequent_words = {word for word, _ in frequencies.most_common(SYNTAX_WORD_COUNT)}
        counts = Counter(ngram for text in texts for ngram in self._get_ngrams(text))
        self.known_ngrams = {ngram for ngram, count in counts.items() if count > 1}

    @staticmethod
    def _split_words(text: str) -> list[str]:
        return re.findall(r"\w+|[^\w\s]", text.lower())

    def _get_ngrams(self, words: list[str]) -> list[tuple[str, ...]]:
        masked = ["^", ".", *(word if word in self.frequent_words else "_" for word in words), "$", "$"]
        return list(zip(masked, masked[1:], masked[2:], masked[3:], strict=False))

    def __call__(self, samples: Samples) -> np.ndarray:
        ngrams = (self._get_ngrams(self._split_words(caption.text)) for caption in samples.captions)
        shares = [sum(ngram not in self.known_ngrams for ngram in row) / len(row) for row in ngrams]
        return -np.reshape(shares, samples.shape)


OBJECT_SCORES: dict[str, Callable[[Findings], float]] = {
    "objects": lambda found: (len(found.named) - len(found.hallucinated)) / max(len(found.present), 1),
    "absent_objects": lambda found: -len(found.hallucinated),
}


def _are_object_rewards_optional(recipe: Recipe) -> bool:
    """Return whether the recipe may train without labels: its rewards are built in, and one needs none."""
    has_other_rewards = bool(recipe.rewards.keys() - OBJECT_SCORES.keys())
    return has_other_rewards and "rewards" in recipe.inherited and not recipe.objects


def remove_unlabelled_rewards(recipe: Recipe, train: Split, instance_files: Sequence[Path]) -> Recipe:
    """Return `recipe` without a built-in recipe's object rewards, if no image in `train` has labels.

    The run's recipe.yaml would otherwise set them explicitly, and training from it would be refused.
    """
    others = {name: weight for name, weight in recipe.rewards.items() if name not in OBJECT_SCORES}
    if others == recipe.rewards or not _are_object_rewards_optional(recipe):
        return recipe
    objects = ObjectLists(None, instance_files)
    if any(objects.get_labels(record) is not None for record in train):
        return recipe
    logger.info(f"No training image has object labels (see --objects), so the rewards are {others}.")
    return recipe.model_copy(update={"rewards": others})


def _build_object_reward(name: str, recipe: Recipe, train: Split, objects: ObjectLists) -> RewardFunction:
    """Without labels, a weight that the user set is refused. One that an older run recorded has no effect."""
    labelled_count = sum(objects.get_labels(record) is not None for record in train)
    if not labelled_count and not _are_object_rewards_optional(recipe):
        raise UserError(
            f"The reward '{name}' needs object labels, and no training image has any. "
            f"Give --objects a file that labels them, or remove '{name}' from --rewards."
        )
    logger.info(
        f"The reward '{name}' applies to the {labelled_count:,} of {len(train):,} training images that "
        "--objects or the data labels."
    )
    return partial(compute_object_reward, OBJECT_SCORES[name], objects)


def compute_object_reward(
    score: Callable[[Findings], float], objects: ObjectLists, samples: Samples
) -> np.ndarray:
    """Return the `score` of the objects in each text, as CHAIR finds them."""
    rewards = np.full(samples.shape, np.nan)
    for row, (record, captions) in zip(rewards, samples.groups, strict=True):
        if (labels := objects.get_labels(record)) is not None:
            row[:] = [score(_find_objects(caption.text, labels, record)) for caption in captions]
    return rewards


def _find_objects(text: str, labels: Sequence[str], record: Record) -> Findings:
    """CHAIR reads the colour orange as the fruit. Penalizing it would teach the model a wrong colour."""
    found = match_objects(text, labels, record.texts)
    colours = [
        mention for mention in found.hallucinated if text[mention.start : mention.end].lower() == "orange"
    ]
    return Findings([mention for mention in found.mentions if mention not in colours], found.present)


class ImageMatchReward:
    """The judge's cosine similarity between a text and its image. Each image is embedded once."""

    def __init__(self) -> None:
        self.siglip = Judge().siglip
        self.image_vectors: dict[str, torch.Tensor] = {}

    def __call__(self, samples: Samples) -> np.ndarray:
        images = torch.stack([self._embed_image(record) for record in samples.records])
        texts = self.siglip.embed_texts([caption.text for caption in samples.captions])
        return torch.einsum("isw,iw->is", texts.unflatten(0, samples.shape), images).numpy()

    def _embed_image(self, record: Record) -> torch.Tensor:
        if record.id not in self.image_vectors:
            pixels = self.siglip.preprocess(read_image(record.image, size=self.siglip.side))
            self.image_vectors[record.id] = self.siglip.embed_image(pixels)
        return self.image_vectors[record.id]
