"""The reward for self-critical training."""

from collections.abc import Iterable, Sequence

import numpy as np

from paracap.metrics.cider import Cider
from paracap.metrics.ngrams import Comparison
from paracap.metrics.scoring import tokenize_references
from paracap.metrics.tokenizer import tokenize

END = " END"  # Tokens are in lower case, so no text can spell this one.


class CiderReward:
    """CIDEr-D with the training set's document frequencies, and the end of a text counted as a word.

    Without that word, a model learns to stop on fragments such as "with a", which match many references.
    """

    def __init__(self, training_references: Iterable[Sequence[str]]) -> None:
        self._cider = Cider(_tokenize_with_end(training_references))

    def __call__(
        self,
        candidates: Sequence[Sequence[str]],
        finished: Sequence[Sequence[bool]],
        references: Sequence[Sequence[str]],
    ) -> np.ndarray:
        """Rewards from 0 to 10, as (images, samples). `finished` marks texts that ended by themselves."""
        (samples,) = {len(group) for group in candidates}
        texts = [
            tokenize(text) + (END if ended else "")
            for group, endings, _ in zip(candidates, finished, references, strict=True)
            for text, ended in zip(group, endings, strict=True)
        ]
        images = np.repeat(np.arange(len(references)), samples)
        return self._cider(Comparison(texts, _tokenize_with_end(references), images)).reshape(-1, samples)


def _tokenize_with_end(references: Iterable[Sequence[str]]) -> list[list[str]]:
    return [[text + END for text in group] for group in tokenize_references(references)]
