"""Ranking a dataset's own texts by how badly they match their images."""

import random
from collections.abc import Iterable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from paracap.data.records import Corpus
from paracap.evaluation.judge import Judge

NEGATIVE_COUNT = 1000  # Images and texts that each pair is contrasted with.
LOGIT_SCALE = 100.0  # About SigLIP's own scale for its cosines.


@dataclass(frozen=True)
class Label:
    split: str
    id: str
    image: str
    """Its path, or an empty string if it is stored in a shard."""
    text: str
    fit: float | None = None
    """None if the image cannot be read."""
    image_match: float | None = None
    problem: str = ""


def audit(corpus: Corpus, judge: Judge) -> list[Label]:
    """Return every text of every split, worst first. Those with an unreadable image precede all others."""
    labels: list[list[Label]] = []

    def iter_images() -> Iterable[str | bytes]:
        for split, records in corpus.splits.items():
            for record in records:
                path = record.image if isinstance(record.image, str) else ""
                labels.append([Label(split, record.id, path, text) for text in record.texts])
                yield record.image

    embeddings = list(judge.embed_images(iter_images(), sum(map(len, corpus.splits.values()))))
    pairs = [(label, image) for group, image in zip(labels, embeddings, strict=True) for label in group]
    unreadable = [replace(label, problem=str(image)) for label, image in pairs if not torch.is_tensor(image)]
    if not (readable := [(label, image) for label, image in pairs if isinstance(image, Tensor)]):
        return unreadable
    texts = judge.embed_texts(judge.siglip, (label.text for label, _ in readable))
    negative_images = _sample_negatives([image for image in embeddings if isinstance(image, Tensor)])
    negative_texts = _sample_negatives(list(texts.values()))
    scored = []
    for label, image in readable:
        fit = _compute_fit(image, texts[label.text], negative_images, negative_texts)
        scored.append(replace(label, fit=fit, image_match=100 * float(image @ texts[label.text])))
    return unreadable + sorted(scored, key=lambda label: label.fit or 0)


def _sample_negatives(vectors: list[Tensor]) -> Tensor:
    return torch.stack(random.Random(0).sample(vectors, min(NEGATIVE_COUNT, len(vectors))))


def _compute_fit(image: Tensor, text: Tensor, images: Tensor, texts: Tensor) -> float:
    """Return the pair's cosine, normalized by its text's similarity to `images` and its image's to `texts`.

    A vague text or an unusual image has low similarity to everything, which does not make the pair wrong.
    """
    normalizers = [(LOGIT_SCALE * cosines).logsumexp(0) for cosines in (images @ text, texts @ image)]
    return float(LOGIT_SCALE * image @ text - sum(normalizers) / 2)
