"""Styles and guidance. The tiny models write noise, so whatever form a text has is the style's doing."""

import re
from dataclasses import replace
from itertools import pairwise
from math import log
from random import Random

import pytest
import torch
import transformers as hf

from paracap import Captioner
from paracap.common.errors import UserError
from paracap.engine.native.logits_processors import apply_guidance
from paracap.engine.native.offline import generate
from paracap.engine.native.plain_text import PlainTextLogitsProcessor
from paracap.engine.sentences import finalize_sentence, has_sentence_end, split_sentences
from tests import tiny, tiny_vlm

PHOTOS = [tiny.create_image(color, n) for n, color in enumerate(tiny.TEXTS)]


@pytest.fixture(scope="module")
def captioner(tmp_path_factory):
    return Captioner.from_pretrained(tiny_vlm.write_model(tmp_path_factory.mktemp("vlm")))


@pytest.mark.parametrize("settings", [{}, {"prompt": "a"}, {"num_beams": 2}, {"do_sample": True}], ids=str)
@pytest.mark.parametrize("style", ["paragraph", "alt-text"])
def test_a_style_gives_plain_whole_sentences_whatever_the_model_wants(captioner, style, settings):
    torch.manual_seed(0)
    for text in captioner.caption(PHOTOS, style=style, max_new_tokens=150, **settings):
        assert re.search(r"""[.!?]["')]*$""", text) and not re.search(r"[\n`]|^[-*#|]", text)
        assert style == "paragraph" or (len(text) <= 125 and len(split_sentences(text)[0]) <= 1)


def test_a_paragraph_streams_by_adding_to_itself_and_does_not_depend_on_its_batch(captioner):
    shown = list(captioner.stream(PHOTOS[1], style="paragraph"))
    assert all(shown[-1].startswith(text) for text in shown)
    assert shown[-1] == captioner.caption(PHOTOS, style="paragraph")[1]


@pytest.mark.parametrize(
    ("text", "sentences"),
    [
        ("A sign on St. Mary St. says 3.5 km. It is red", ["A sign on St. Mary St. says 3.5 km."]),
        ('It says "Stop." A car waits!', ['It says "Stop."', "A car waits!"]),
        ('A 27" sign says "Stop. Look." Go.', ['A 27" sign says "Stop. Look."', "Go."]),
        (
            "It opens at 9 a.m. and shuts at 5 p.m. It's the dogs' day.",
            ["It opens at 9 a.m. and shuts at 5 p.m.", "It's the dogs' day."],
        ),
    ],
)
def test_where_sentences_end(text, sentences):
    assert split_sentences(text)[0] == sentences


def test_a_closed_sentence_is_whole_and_within_its_limit():
    random, words = Random(0), ["a", "dog", "with", "the", '"Stop', "x" * 130, "runs,", "cat.", "B."]
    for _ in range(2000):
        text = finalize_sentence(" ".join(random.choices(words, k=random.randint(1, 60))), 125)
        assert len(text) <= 125 and re.search(r'\."?$', text), text
    assert finalize_sentence("a dog runs on the") == "A dog runs." and has_sentence_end("It is a dog.")


def test_a_sentence_that_repeats_ends_the_text(captioner):
    vocabulary = captioner.backend.vocabulary
    prose, logits = PlainTextLogitsProcessor(vocabulary), torch.zeros(1, len(vocabulary.pieces))
    logits[0, vocabulary.encode(["the"])[0][0]] = 20
    for text, ends in (
        ("the grass is green. a red box.", False),
        ("the grass is green. the grass is green.", True),
    ):
        tokens = torch.tensor([[vocabulary.decoder_start_token_id, *vocabulary.encode([text])[0][:-1]]])
        assert (prose(tokens, logits).argmax() in vocabulary.eos_token_ids) == ends


def test_guidance_has_transformers_meaning_among_the_plausible_tokens():
    conditional, unconditional = (
        torch.tensor([[0.5, 0.49, 0.01]]).log(),
        torch.tensor([[0.9, 0.1, 1e-9]]).log(),
    )
    scores = apply_guidance(conditional, unconditional, 2)[0]
    assert scores[1] == pytest.approx(log(0.1) + 2 * (log(0.49) - log(0.1)))
    assert scores.argsort(descending=True).tolist() == [1, 0, 2]


def test_guidance_works_for_encoder_decoder_models_and_is_off_at_one(trained, captioner):
    assert Captioner.from_pretrained(trained.run).caption(PHOTOS, guidance_scale=1.5) == [
        *tiny.TEXTS.values()
    ]
    plain = captioner.caption(PHOTOS, max_new_tokens=9)
    assert captioner.caption(PHOTOS, max_new_tokens=9, guidance_scale=1) == plain
    assert captioner.caption(PHOTOS, max_new_tokens=9, guidance_scale=3) != plain


@torch.no_grad()
def test_guided_tokens_follow_transformers_logits_with_and_without_the_image(captioner):
    stock = hf.AutoModelForImageTextToText.from_pretrained(captioner.backend.source.name)
    variant, chat = (
        tiny_vlm.get_variant(stock),
        [{"role": "user", "content": [{"type": "text", "text": "a"}]}],
    )
    with_image = tiny_vlm.build_reference_inputs(variant, PHOTOS[0], "a")
    without_image = tiny_vlm.create_reference_processor(variant).apply_chat_template(
        chat, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )
    expected = []

    def compute_log_probs(inputs):
        input_ids = torch.tensor([inputs["input_ids"][0].tolist() + expected])
        pixels = {key: value for key, value in inputs.items() if key.startswith("pixel")}
        return stock(input_ids=input_ids, **pixels).logits[0, -1].log_softmax(0)

    for _ in range(8):
        conditional, unconditional = map(compute_log_probs, (with_image, without_image))
        scores = unconditional + 3 * (conditional - unconditional)
        expected.append(int(scores.masked_fill(conditional < conditional.max() + log(0.1), -1e9).argmax()))
    guided, unguided = (
        next(captioner.describe_each(PHOTOS[0], prompt="a", max_new_tokens=8, guidance_scale=scale))
        for scale in (3, 1)
    )
    assert guided.tokens == expected != unguided.tokens


def test_a_prompt_is_one_exact_question_even_for_a_model_with_a_style(captioner):
    styled = Captioner.from_pretrained(captioner.backend.source.name, style="paragraph")
    assert styled.caption(PHOTOS, prompt="a", max_new_tokens=9) == captioner.caption(
        PHOTOS, prompt="a", max_new_tokens=9
    )


def test_a_captioner_that_writes_no_paragraphs_says_so(tmp_path):
    with pytest.raises(UserError, match="does not support style 'paragraph'"):
        Captioner.from_pretrained(tiny_vlm.write_model(tmp_path, "blip"), style="paragraph")


class ScriptedState:
    """A decoder that prefers the tokens of one text, at each step."""

    def __init__(self, tokens, vocabulary_size):
        self.tokens, self.vocabulary_size = iter(tokens), vocabulary_size

    def step(self, _):
        logits = torch.zeros(1, self.vocabulary_size)
        logits[0, next(self.tokens, 2)] = 8
        return logits


def caption_scripted(backend, monkeypatch, text, **settings):
    state = ScriptedState(backend.vocabulary.encode([text])[0], len(backend.vocabulary.pieces) + 8)
    monkeypatch.setattr(type(backend), "prefill", lambda *_: state)
    [caption] = Captioner(backend).describe_each(PHOTOS[0], prompt="a", guidance_scale=1, **settings)
    return caption


def stream_scripted(captioner, monkeypatch, text, **settings):
    vocabulary = captioner.backend.vocabulary
    state = ScriptedState(vocabulary.encode([text])[0], len(vocabulary.pieces) + 8)
    monkeypatch.setattr(type(captioner.backend), "prefill", lambda *_: state)
    return list(captioner.stream(PHOTOS[0], style="paragraph", prompt="a", guidance_scale=1, **settings))


def test_a_paragraph_streams_word_by_word(captioner, monkeypatch):
    assert stream_scripted(captioner, monkeypatch, "red box sits. green grass grows.") == [
        "Red",
        "Red box",
        "Red box sits.",
        "Red box sits. Green",
        "Red box sits. Green grass",
        "Red box sits. Green grass grows.",
    ]


def test_streamed_text_is_never_retracted(captioner, monkeypatch):
    random = Random(0)
    words = [
        "the",
        "with a",
        "red",
        "box",
        "box.",
        "grass,",
        "green.",
        '"go',
        'now."',
        "$4.50",
        "9 a.m.",
        "It",
    ]
    for _ in range(150):
        text = " ".join(random.choices(words, k=random.randint(2, 40)))
        updates = stream_scripted(captioner, monkeypatch, text, max_new_tokens=random.randint(12, 120))
        assert all(later.startswith(earlier) for earlier, later in pairwise(updates)), updates


@pytest.mark.parametrize("style", ["paragraph", "alt-text"])
@pytest.mark.parametrize(
    "text",
    [
        "Open 9:30 - 19:30.",
        "Tea is $10.00, pie $20.00, ham $1,000,000.",
        'It says "Note: go. Note: go *now*!" in red.',
        "It says \u201cStop. Go.\u201d",
        "It says 'Don't go. Stay.' in red.",
        "Open 9 a.m. to 5 p.m.",
        'A 27" TV is #1 at -5 C, by a_b@x.io.',
    ],
)
def test_a_style_keeps_numbers_and_quotations_intact(captioner, monkeypatch, style, text):
    caption = caption_scripted(captioner.backend, monkeypatch, text, style=style)
    assert (caption.text, caption.finished) == (text, True)


@pytest.mark.parametrize("style", ["paragraph", "alt-text"])
@pytest.mark.parametrize(
    ("text", "generated_prefix", "expected"),
    [
        ("the grass is green.", "the grass is", "The grass."),
        ("the grass is green.", "the", "The..."),
        ("Tea is $49.99.", "Tea is $49.", "Tea."),
        ('It says "No dogs allowed".', 'It says "No dogs', 'It says "No dogs..."'),
    ],
)
def test_a_styled_text_truncated_by_max_new_tokens_is_not_finished(
    captioner, monkeypatch, style, text, generated_prefix, expected
):
    limit = len(captioner.backend.vocabulary.encode([generated_prefix])[0]) - 1
    caption = caption_scripted(captioner.backend, monkeypatch, text, style=style, max_new_tokens=limit)
    assert (caption.text, caption.finished) == (expected, False)


def test_a_forced_eos_token_does_not_count_as_finished(captioner, monkeypatch):
    generation = hf.GenerationConfig(forced_eos_token_id=captioner.backend.vocabulary.eos_token_id)
    backend = replace(captioner.backend, generation_config=generation)
    assert not caption_scripted(backend, monkeypatch, "the grass is green", max_new_tokens=3).finished
    assert caption_scripted(backend, monkeypatch, "the grass is green", max_new_tokens=9).finished


def test_reasoning_is_closed_in_the_prompt_and_removed_from_the_text(captioner, monkeypatch):
    family = captioner.backend.family
    suffix = "{{ '<think>\\n' if add_generation_prompt else '' }}"
    thinking_family = replace(family, chat_template=family.chat_template + suffix)
    prompt = family.tokenizer.decode(thinking_family._tokenize_prompt({}, "a"))
    assert prompt.endswith("Assistant:<think>\n\n</think>\n\n")
    text = "<think>is it red?</think>\n\nthe grass"
    assert caption_scripted(captioner.backend, monkeypatch, text).text == "the grass"


def test_a_style_ignores_the_checkpoints_do_sample_but_not_the_callers(captioner):
    sampling = Captioner(replace(captioner.backend, generation_config=hf.GenerationConfig(do_sample=True)))
    settings = {"style": "alt-text", "max_new_tokens": 12}
    greedy = captioner.caption(PHOTOS, **settings)
    assert sampling.caption(PHOTOS, **settings) == greedy
    assert sampling.caption(PHOTOS, do_sample=True, **settings) != greedy
    assert sampling.backend.resolve_decoding().do_sample


@torch.inference_mode()
def test_the_kv_cache_budget_limits_the_batch_and_changes_no_text(captioner, monkeypatch):
    backend, settings = captioner.backend, {"num_beams": 2, "max_new_tokens": 10}
    expected = captioner.caption(PHOTOS * 2, **settings)
    features = backend.encode([backend.prepare(photo) for photo in PHOTOS * 2])
    state = backend.prefill(features[:1], 1, 1)
    measured_bytes_per_token = sum(buffer[0, :, 0].nbytes for buffer in state.kv_cache.buffers)
    assert backend.cache_bytes_per_token == measured_bytes_per_token
    image_bytes = 2 * (state.lengths[0] + 10) * measured_bytes_per_token
    monkeypatch.setattr("paracap.engine.native.kv_cache_budget.CPU_CACHE_BYTES", 3 * image_bytes)
    row_counts, step = [], type(state).step
    monkeypatch.setattr(type(state), "step", lambda self, ids: row_counts.append(len(ids)) or step(self, ids))
    assert captioner.caption(PHOTOS * 2, **settings) == expected
    assert [
        caption.text for caption in generate(backend, features, backend.resolve_decoding(**settings))
    ] == expected
    assert max(row_counts) == 3 * 2
