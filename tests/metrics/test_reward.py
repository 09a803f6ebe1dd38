import numpy as np
import pytest
from pycocoevalcap.cider.cider import Cider

from paracap.metrics.reward import CiderReward


def compute_toolkit_rewards(candidates, references, *, end):
    """With an ordinary word standing for the end, and the whole training set as the corpus."""
    with_ends = {image: [f"{text} stop" for text in group] for image, group in enumerate(references)}
    return Cider().compute_score(with_ends, {image: [text + end] for image, text in enumerate(candidates)})[1]


def test_a_batch_is_scored_with_the_statistics_of_the_whole_training_set(corpus):
    (first, references), (second, _) = corpus(0, shortest=0), corpus(1, shortest=0)
    expected = np.stack(
        [
            compute_toolkit_rewards(first, references, end=" stop"),
            compute_toolkit_rewards(second, references, end=""),
        ],
        axis=1,
    )
    batch = [7, 2, 19, 2]
    rewards = CiderReward(iter(references))(
        [[first[image], second[image]] for image in batch],
        [[True, False]] * len(batch),
        [references[image] for image in batch],
    )
    assert expected[batch].any()
    assert rewards == pytest.approx(expected[batch])


def test_only_really_ending_earns_the_end_token():
    references = [["A dog runs on grass."], ["A cat sleeps."]]
    samples = ["a dog runs on grass", "a dog runs on grass", "a dog runs on grass END", ""]
    ((ended, cut_off, pretending, empty),) = CiderReward(references)(
        [samples], [[True, False, False, False]], references[:1]
    )
    assert ended == pytest.approx(10)
    assert ended > cut_off > pretending > empty == 0
