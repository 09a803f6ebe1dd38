"""The samplers, with transformers' `generate` as the oracle."""

import pytest
import torch
from transformers import AutoModelForImageTextToText

from paracap.common.errors import UserError
from paracap.engine.native.engine import NativeEngine
from paracap.engine.native.offline import generate
from paracap.engine.native.speculative_decoding import DraftTable
from paracap.engine.native.trigram_penalty import TrigramPenalty
from paracap.engine.protocol import CaptionRequest, ImageFeatures
from paracap.engine.request_loop import run_requests
from paracap.models.encoder_decoder.decoder import DecoderInputs
from paracap.models.fast import gpt2_state
from paracap.models.loading import load_backend
from tests import tiny

SETTINGS = [
    {},
    {"repetition_penalty": 1.3, "min_new_tokens": 6},
    {"no_repeat_ngram_size": 2},
    {"num_beams": 3},
    {"num_beams": 4, "length_penalty": 0.5, "early_stopping": True},
    {"num_beams": 2, "length_penalty": 2.0, "early_stopping": "never"},
    {
        "num_beams": 3,
        "length_penalty": 0.0,
        "repetition_penalty": 1.2,
        "no_repeat_ngram_size": 3,
        "min_new_tokens": 4,
    },
]
LIMIT = 14


def randomize_weights(backend):
    """Random weights large enough to give varied texts, which end at varied lengths."""
    torch.manual_seed(0)
    for weight in backend.model.parameters():
        if weight.ndim > 1:
            weight.data.normal_(std=0.25)
    backend.model.decoder.get_output_embeddings().weight.data[backend.vocabulary.eos_token_id] *= 3
    return backend, torch.randn(12, *backend.preprocessor.dummy_pixel_values.shape)


def truncate_after_eos(row, end):
    return row[: row.index(end) + 1] if end in row else row


@pytest.mark.parametrize("decoder", ["gpt2", "bert", "trocr"])
@torch.no_grad()
def test_tokens_equal_stock_generate(build, tmp_path, decoder):
    backend, pixels = randomize_weights(build(decoder=decoder))
    backend.save(tmp_path / "model")
    stock = AutoModelForImageTextToText.from_pretrained(tmp_path / "model")
    endings = set()
    for settings in SETTINGS:
        actual = generate(
            backend,
            tiny.encode_pixels(backend, pixels),
            backend.resolve_decoding(max_new_tokens=LIMIT, **settings),
        )
        expected = stock.generate(pixels, max_new_tokens=LIMIT, **settings)[:, 1:].tolist()
        assert [c.tokens for c in actual] == [
            truncate_after_eos(row, backend.vocabulary.eos_token_id) for row in expected
        ], settings
        endings |= {(len(caption.tokens), caption.finished) for caption in actual}
    assert len(endings) > 3
    assert (LIMIT, False) in endings


@pytest.mark.parametrize("settings", [{}, {"num_beams": 3}])
@torch.no_grad()
def test_prefix_tokens_equal_the_language_models_own_generate(build, settings):
    backend, pixels = randomize_weights(build(decoder="llama", bridge="prefix"))
    model, end = backend.model, backend.vocabulary.eos_token_id
    start = model.decoder.get_input_embeddings()(
        torch.full((len(pixels), 1), backend.vocabulary.decoder_start_token_id)
    )
    prompt = torch.cat([tiny.project_images(backend, pixels), start], dim=1)

    actual = generate(
        backend,
        tiny.encode_pixels(backend, pixels),
        backend.resolve_decoding(max_new_tokens=LIMIT, **settings),
    )
    expected = model.decoder.generate(
        inputs_embeds=prompt, max_new_tokens=LIMIT, pad_token_id=end, **settings
    )

    assert [caption.tokens for caption in actual] == [
        truncate_after_eos(row, end) for row in expected.tolist()
    ]


@pytest.mark.parametrize(
    "keys",
    [
        {"summary": True},
        {"decoder": "roberta"},
        {"decoder": "new:attention-lstm"},
        {"decoder": "new:hierarchical-lstm"},
    ],
)
@torch.no_grad()
def test_an_image_gets_the_same_beams_alone_as_in_a_batch(build, keys):
    backend = build(**keys)
    features = tiny.encode_pixels(backend, torch.randn(5, *backend.preprocessor.dummy_pixel_values.shape))
    for weight in backend.model.parameters():
        weight.data += 0.2 * torch.randn_like(weight)
    decoding = backend.resolve_decoding(max_new_tokens=8, num_beams=3)

    assert generate(backend, features, decoding) == [
        generate(backend, [one], decoding)[0] for one in features
    ]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@torch.no_grad()
def test_steps_of_fixed_shape_give_the_same_tokens(build, monkeypatch, device):
    backend, pixels = randomize_weights(build(summary=True))
    backend.model.to(device)
    features = tiny.encode_pixels(backend, pixels)
    decodings = [backend.resolve_decoding(max_new_tokens=LIMIT, **settings) for settings in SETTINGS]
    plain = [generate(backend, features, decoding) for decoding in decodings]
    if device == "cpu":  # The same step, run afresh each time.
        monkeypatch.setattr(gpt2_state, "capture_cuda_graph", lambda work: work)
    backend.model.cuda_graphs = True

    assert [generate(backend, features, decoding) for decoding in decodings] == plain
    assert len({len(caption.tokens) for captions in plain for caption in captions}) > 2


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("decoder", ["gpt2", "bert"])
def test_left_to_choose_cuda_graphs_are_used_where_they_work(build, device, decoder):
    backend = build(decoder=decoder)
    model = backend.model.to(device)
    backend.optimize_for_inference(int8=False, cuda_graphs=None)
    assert model.cuda_graphs == ((device, decoder) == ("cuda", "gpt2"))


@pytest.mark.parametrize("num_beams", [1, 3])
@pytest.mark.parametrize("decoder", ["gpt2", "bert"])
@torch.no_grad()
def test_recomputing_after_a_failed_decode_pass_changes_no_token(build, decoder, num_beams):
    backend, pixels = randomize_weights(build(decoder=decoder))
    features = tiny.encode_pixels(backend, pixels)
    decoding = backend.resolve_decoding(max_new_tokens=LIMIT, num_beams=num_beams)
    expected, calls = generate(backend, features, decoding), []

    def fail_once(*_):
        calls.append(1)
        if len(calls) == 8:
            raise torch.OutOfMemoryError

    backend.model.decoder.get_output_embeddings().register_forward_hook(fail_once)
    assert generate(backend, features, decoding) == expected
    assert 8 < len(calls) <= 8 + LIMIT


def test_cuda_graphs_are_refused_on_a_cpu(build):
    with pytest.raises(UserError, match="needs a GPU"):
        build().optimize_for_inference(int8=False, cuda_graphs=True)


@pytest.mark.parametrize("settings", [{}, {"no_repeat_ngram_size": 3}, {"do_sample": True, "top_k": 3}])
@pytest.mark.parametrize(
    "keys",
    [
        {"summary": True},
        {"bridge": "prefix"},
        {"decoder": "bert"},
        {"decoder": "roberta", "summary": True},
        {"decoder": "llama", "bridge": "prefix"},
    ],
    ids=str,
)
@torch.no_grad()
def test_drafts_save_steps_and_change_no_token(build, keys, settings):
    backend, pixels = randomize_weights(build(**keys))
    decoding, steps = backend.resolve_decoding(max_new_tokens=LIMIT, **settings), []
    backend.model.decoder.get_output_embeddings().register_forward_hook(lambda *_: steps.append(1))

    def run_in_turn(draft_table):
        torch.manual_seed(0)
        steps.clear()
        requests = [
            CaptionRequest(str(index), ImageFeatures(features), settings=decoding.model_dump())
            for index, features in enumerate(tiny.encode_pixels(backend, pixels))
        ]
        outputs = run_requests(NativeEngine(backend, 1, draft_table=draft_table), requests, 1)
        return [output.captions[0] for output in outputs], len(steps)

    (plain, plain_steps), (drafted, drafted_steps) = run_in_turn(None), run_in_turn(DraftTable())
    assert drafted == plain
    assert drafted_steps < plain_steps


@pytest.mark.parametrize("keys", [{"summary": True}, {"decoder": "bert"}], ids=str)
@torch.no_grad()
def test_samples_of_one_image_read_their_own_text_only(build, keys):
    backend, pixels = randomize_weights(build(**keys))
    model, texts = backend.model, torch.randint(5, 50, (6, 4))
    texts[:, 0] = backend.vocabulary.decoder_start_token_id
    image = tiny.project_images(backend, pixels[:2])
    state = model.text_decoder.prefill(image, 3, 4)

    stepped = torch.stack([state.step(tokens) for tokens in texts.T], dim=1)

    whole = model.text_decoder.compute_logits(image, DecoderInputs(texts, texts >= 0, torch.arange(6) // 3))
    torch.testing.assert_close(stepped.flatten(0, 1), whole, atol=1e-4, rtol=1e-4)


@torch.no_grad()
def test_samples_follow_the_models_distribution_and_its_cuts(build):
    backend, pixels = randomize_weights(build())
    features = tiny.encode_pixels(backend, pixels[:1])
    logits = backend.prefill(features, 1, 1).step(torch.tensor([backend.vocabulary.decoder_start_token_id]))[
        0
    ]
    likeliest = (logits / 2).topk(4)
    decoding = backend.resolve_decoding(max_new_tokens=1, do_sample=True, top_k=4, temperature=2.0)

    drawn = torch.tensor(
        [caption.tokens[0] for caption in generate(backend, features, decoding, samples=4000)]
    )

    shares = (drawn[:, None] == likeliest.indices).float().mean(0)
    assert shares.sum() == pytest.approx(1)
    torch.testing.assert_close(shares, likeliest.values.softmax(0), atol=0.03, rtol=0)


@pytest.mark.parametrize("decoder", ["gpt2", "bert"])
def test_trigram_penalty_charges_for_each_earlier_use_of_a_word_trigram(build, decoder):
    vocabulary = build(decoder=decoder).vocabulary

    def compute_costs(text):
        tokens = torch.tensor([[vocabulary.decoder_start_token_id, *vocabulary.encode([text])[0][:-1]]])
        scores = TrigramPenalty(vocabulary, 1.5)(tokens, torch.zeros(1, len(vocabulary.pieces)))[0]
        return {
            vocabulary.pieces[token].lower(): -scores[token].item() for token in scores.nonzero().flatten()
        }

    # "zebra" is several tokens, and its last two alone would also match "cobra".
    assert compute_costs(
        "The zebra is red. the zebra is green. a cobra is blue. zebra is red. a zebra is"
    ) == {
        " red": 3.0,
        " green": 1.5,
    }
    assert compute_costs("the grass is green. the water is") == {}


def test_decoding_settings_survive_saving_and_reach_stock_generate(build, tmp_path):
    backend = build()
    settings = {"max_new_tokens": 33, "min_new_tokens": 30, "num_beams": 2, "trigram_penalty": 0.5}
    backend.set_decoding(backend.resolve_decoding(**settings))
    backend.save(tmp_path / "model")

    assert load_backend(tmp_path / "model").resolve_decoding() == backend.resolve_decoding(**settings)
    stock = AutoModelForImageTextToText.from_pretrained(tmp_path / "model")
    assert 30 < stock.generate(backend.preprocessor.dummy_pixel_values[None]).shape[1] <= 34
    assert stock.config.decoder_start_token_id == backend.vocabulary.decoder_start_token_id
    assert backend.resolve_decoding(do_sample=True).num_beams == 1


def test_a_length_past_the_position_table_is_refused(build):
    with pytest.raises(UserError, match="positions for 1024 tokens"):
        build().resolve_decoding(max_new_tokens=1025)
