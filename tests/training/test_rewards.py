import json

import numpy as np
import pytest

from paracap import Judge
from paracap.common.errors import UserError
from paracap.config.loading import load_recipe
from paracap.data.records import Record
from paracap.engine.protocol import Caption
from paracap.training.rewards import Samples, build_rewards
from tests import tiny

TRAIN = [
    Record("1", "1.jpg", ("The man is wearing a red shirt. The sky is blue.",), objects=("person", "kite")),
    Record("2", "2.jpg", ("A dog is on a bench. The grass is green and long, and it is wet.",)),
    Record("3", "3.jpg", ("Two planes fly.",)),
]


def compute_reward(name, records, texts, train=TRAIN):
    """Return the reward `name` of the same `texts` for each record."""
    [reward] = build_rewards(load_recipe("vit-gpt2-scst", {"rewards": {name: 1}}), train, ())
    return reward.function(Samples(records, [Caption([], text, True) for text in texts] * len(records)))


def test_objects_pays_for_present_objects_and_charges_for_absent_ones():
    texts = ["A man with a kite.", "A man. A man.", "A man, a dog and a dog.", "Nothing."]
    labelled, unlabelled = compute_reward("objects", TRAIN[:2], texts)
    assert labelled.tolist() == [1, 0.5, -0.5, 0]
    assert np.isnan(unlabelled).all()


def test_absent_objects_charges_each_mention_but_not_the_colour_orange():
    texts = ["A man with an orange kite.", "A man with oranges.", "A man, a dog and a dog."]
    assert compute_reward("absent_objects", TRAIN[:1], texts).tolist() == [[0, -1, -2]]


def test_objects_is_refused_without_any_labels():
    with pytest.raises(UserError, match="Give --objects"):
        compute_reward("objects", TRAIN[:1], ["A man."], train=TRAIN[1:])


def test_a_built_in_recipe_with_only_object_rewards_is_refused_without_labels():
    with pytest.raises(UserError, match="Give --objects"):
        build_rewards(load_recipe("smolvlm-styles-scst"), TRAIN[1:], ())


def test_a_resumed_built_in_recipe_trains_without_object_labels():
    rewards = {
        r.name: r.function for r in build_rewards(load_recipe("siglip2-paragraphs-scst"), TRAIN[1:], ())
    }
    assert np.isnan(rewards["objects"](Samples(TRAIN[1:2], [Caption([], "A dog.", True)]))).all()


def test_a_built_in_recipe_without_object_labels_trains_again_from_its_recorded_recipe(
    cli, trained, tmp_path, without_java
):
    options = [
        "--data",
        trained.data,
        "--start_from",
        trained.run,
        "--max_steps",
        1,
        "--max_target_length",
        20,
    ]
    command = [
        "train",
        "siglip2-paragraphs-scst",
        *options,
        "--max_new_tokens",
        9,
        "--output_dir",
        tmp_path / "a",
    ]
    assert (first := cli(*command)).code == 0, first.err
    assert list(load_recipe(str(tmp_path / "a/recipe.yaml")).rewards) == ["paragraph_cider", "bleu", "syntax"]

    again = cli("train", tmp_path / "a/recipe.yaml", "--output_dir", tmp_path / "b")

    assert again.code == 0, again.err
    assert tiny.read_losses(tmp_path / "b") == tiny.read_losses(tmp_path / "a")
    assert "already finished" in (repeated := cli(*command).err) and "keeps the settings" not in repeated


def test_bleu_is_smoothed_and_divides_by_the_longer_text():
    """The reference is 4 tokens with its sentence end. The second text shares 3 unigrams and 1 bigram."""
    [[same, different, short]] = compute_reward(
        "bleu", TRAIN[2:], ["Two planes fly.", "Two planes land.", "Two"]
    )
    assert same == pytest.approx((5 * 4 * 3 * 2) ** 0.25 / 5)
    assert different == pytest.approx((4 * 2 * 1 * 1) ** 0.25 / 5)
    assert short == pytest.approx(2**0.25 / 5)


def test_syntax_charges_for_a_broken_sentence_and_not_for_an_unseen_noun(monkeypatch):
    monkeypatch.setattr("paracap.training.rewards.SYNTAX_WORD_COUNT", 5)
    pairs = [("sky", "blue"), ("grass", "long"), ("dog", "wet")]
    train = [Record(noun, "", (f"The {noun} is very {word} and {noun}y.",)) for noun, word in pairs]
    texts = ["The water is very calm and clear.", "The water is very and."]
    [[whole, broken]] = compute_reward("syntax", train[:1], texts, train)
    assert whole == 0 and broken == pytest.approx(-4 / 7)  # Four of its seven 4-grams hold "and".


def test_paragraph_cider_pays_less_for_a_misplaced_full_stop():
    texts = [TRAIN[0].texts[0], "The man is wearing. A red shirt the sky is blue."]
    [[whole, broken]] = compute_reward("paragraph_cider", TRAIN[:1], texts)
    [[whole_cider, broken_cider]] = compute_reward("cider", TRAIN[:1], texts)
    assert whole_cider == broken_cider
    assert broken < 0.8 * whole


def test_paragraph_cider_averages_the_length_penalty_over_the_training_texts():
    expected = 10 * np.mean(np.exp(-((11 - np.array([11, 16, 3])) ** 2) / 72))
    assert compute_reward("paragraph_cider", TRAIN[:1], TRAIN[0].texts).item() == pytest.approx(expected)


def test_image_match_equals_the_judges_score(judges, tmp_path, monkeypatch):
    monkeypatch.setattr("paracap.evaluation.judge.IMAGE_MODEL", judges[0])
    records = [Record(color, str(tmp_path / f"{color}.png"), ("",)) for color in ("red", "blue")]
    for record in records:
        tiny.create_image(record.id).save(record.image)
    texts = list(tiny.TEXTS.values())
    expected = [Judge().score([record.image] * len(texts), texts)["image_match"] for record in records]
    assert 100 * compute_reward("image_match", records, texts) == pytest.approx(np.array(expected), abs=1e-3)


def test_the_object_reward_trains_away_an_absent_object_and_each_reward_is_logged(train, trained, tmp_path):
    """The starting model writes "birds" for every yellow image. Here no label or reference names one."""
    train.data.write_text(train.data.read_text().replace("birds", "things"))
    labels = {f"{index:03}": ["cup"] for index in range(1, 19)}  # Image 000 has none.
    (tmp_path / "objects.json").write_text(json.dumps(labels))
    keys = {"objective": "self-critical", "rewards": {"cider": 1e-6, "objects": 2}, "eval_steps": 99}
    keys |= {"objects": str(tmp_path / "objects.json"), "global_batch_size": 10, "num_train_epochs": 15}
    keys |= {"self_critical_samples": 16}
    run = train(**tiny.get_start_from_keys(trained.run), **keys)

    first, *_, last = (entry for entry in run.read("history.json") if "reward" in entry)
    assert first["rewards/cider"] > 0
    assert first["rewards/objects"] < -10 and last["rewards/objects"] > -2

    (tmp_path / "objects.json").write_text(json.dumps(labels | {"000": ["bird"]}))
    assert "other labels" in train(**tiny.get_start_from_keys(trained.run), **keys, code=1).err


def test_rewards_replace_those_of_the_recipe():
    assert load_recipe("vit-gpt2-scst", {"rewards": {"objects": 0.5}}).rewards == {"objects": 0.5}


@pytest.mark.parametrize(
    ("recipe", "rewards", "message"),
    [
        ("vit-gpt2-scst", "{ciderr: 1}", "'objects'"),
        ("vit-gpt2-scst", "{cider: -1}", "greater than or equal to 0"),
        ("vit-gpt2-scst", "{cider: 0}", "above 0"),
        ("vit-gpt2", "{objects: 1}", "objective: self-critical"),
    ],
)
def test_unusable_rewards_are_refused(cli, recipe, rewards, message):
    result = cli("train", recipe, "--rewards", rewards)
    assert result.code == 1 and message in result.err
