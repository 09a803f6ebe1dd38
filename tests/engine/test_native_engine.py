"""The native engine's batching, admission and failure isolation."""

import weakref
from dataclasses import replace
from threading import Event

import pytest
import torch

from paracap.config.prompting import Prompting
from paracap.engine.engine_thread import EngineThread
from paracap.engine.native import logits_processors
from paracap.engine.native.engine import NativeEngine
from paracap.engine.native.kv_cache_budget import RequestLimits
from paracap.engine.native.logits_processors import OpenAIPenalties
from paracap.engine.native.offline import generate
from paracap.engine.native.trigram_penalty import TrigramPenalty
from paracap.engine.protocol import CaptionRequest, ImageFeatures, PreprocessedImage
from paracap.engine.request_loop import run_requests
from paracap.models.backend import PromptError
from paracap.models.loading import load_backend
from paracap.models.vision_language.state import VisionLanguageState
from tests import tiny, tiny_vlm

SMALL_IMAGE, LARGE_IMAGE = (tiny.create_image("red").resize((side, side)) for side in (8, 40))
PROMPTS = ["the grass is", "a", "some blue water"]


@pytest.fixture(scope="module")
def backend(tmp_path_factory):
    return load_backend(tiny_vlm.write_model(tmp_path_factory.mktemp("vlm"), "qwen2_vl"))


def create_request(request_id, image=SMALL_IMAGE, prompt="a", length=6, **settings):
    settings |= {"min_new_tokens": length, "max_new_tokens": length}
    return CaptionRequest(str(request_id), image, prompt, settings)


def run_together(backend, requests, **options):
    return list(run_requests(NativeEngine(backend, len(requests), **options), requests, len(requests)))


def test_of_two_requests_with_one_prompt_only_the_one_too_long_for_its_image_fails(backend):
    requests = [create_request(*item, "x" * 485, 3) for item in enumerate([SMALL_IMAGE, LARGE_IMAGE])]
    small, large = run_together(backend, requests)
    assert len(small.captions[0].tokens) == 3 and isinstance(large.error, PromptError)


@pytest.mark.parametrize("stage", ["encode", "prefill", "sample"])
def test_an_exception_fails_only_the_request_that_causes_it(backend, monkeypatch, stage):
    requests = [
        create_request(index, prompt=prompt, trigram_penalty=1) for index, prompt in enumerate(PROMPTS)
    ]
    expected = run_together(backend, requests)
    first_tokens = [output.captions[0].tokens[:2] for output in expected]
    assert first_tokens.count(first_tokens[1]) == 1
    prefill = type(backend).prefill

    def fail_in_prefill(self, features, row_count, limit, prompts):
        if PROMPTS[1] in prompts:
            raise IndexError
        return prefill(self, features, row_count, limit, prompts)

    def fail_in_sampling(self, input_ids, scores):
        if first_tokens[1] in input_ids[:, 1:].tolist():
            raise IndexError
        return scores

    if stage == "encode":
        requests[1] = replace(requests[1], image=PreprocessedImage({}))
    elif stage == "prefill":
        monkeypatch.setattr(type(backend), "prefill", fail_in_prefill)
    else:
        monkeypatch.setattr(logits_processors.TrigramPenalty, "__call__", fail_in_sampling)
    outputs = run_together(backend, requests)
    assert isinstance(outputs[1].error, LookupError)
    assert outputs[::2] == expected[::2]


@pytest.mark.parametrize("settings", [{}, {"num_beams": 2}, {"guidance_scale": 2}], ids=str)
def test_an_exception_in_a_decode_pass_fails_only_the_request_that_causes_it(backend, monkeypatch, settings):
    prompts = ["x" * 40, *PROMPTS[:2]]
    requests = [create_request(index, prompt=prompt, **settings) for index, prompt in enumerate(prompts)]
    requests.append(replace(create_request(3, **settings), stream=True))
    expected, step = run_together(backend, requests), VisionLanguageState.step
    max_length = max(output.prompt_token_count for output in expected) + 1

    def fail_past_max_length(self, input_ids):
        logits = step(self, input_ids)
        if max(self.lengths) > max_length:  # In request 0's third step, after the cache has changed.
            raise IndexError
        return logits

    monkeypatch.setattr(VisionLanguageState, "step", fail_past_max_length)
    outputs = run_together(backend, requests)
    [failed] = (output for output in outputs if output.request_id == "0")
    assert isinstance(failed.error, IndexError)
    for request_id in "123":  # The streamed request has the same partial outputs, too.
        actual = [output for output in outputs if output.request_id == request_id]
        assert actual == [output for output in expected if output.request_id == request_id]


@pytest.mark.parametrize("settings", [{}, {"num_beams": 2}, {"guidance_scale": 2}], ids=str)
def test_aborting_one_request_of_a_group_frees_its_rows_and_changes_no_other(backend, settings):
    requests = [create_request(index, prompt=prompt, **settings) for index, prompt in enumerate(PROMPTS)]
    engine = NativeEngine(backend, 3)
    for request in requests:
        engine.add_request(request)
    engine.step()
    [batch] = engine.runner.batches
    [_], row_count = batch.rows, batch.row_count
    engine.abort("0")
    engine.step()
    assert batch.row_count == row_count * 2 // 3
    assert [output for _ in range(6) for output in engine.step()] == run_together(backend, requests)[1:]
    assert not engine.runner.batches


@torch.inference_mode()
def test_features_give_the_same_text_as_their_image_and_are_not_encoded_again(backend, monkeypatch):
    expected = run_together(backend, [create_request(0)])
    [features] = backend.encode([backend.prepare(SMALL_IMAGE)])
    monkeypatch.setattr(type(backend), "encode", None)
    assert run_together(backend, [create_request(0, ImageFeatures(features))]) == expected


@torch.inference_mode()
def test_without_apply_style_a_style_selects_only_the_prompt(backend):
    styled, features = (
        backend.with_prompting(Prompting(style="alt-text")),
        backend.encode([backend.create_dummy_inputs()]),
    )
    decoding = backend.resolve_decoding(max_new_tokens=20)
    expected = generate(backend, features, decoding, [styled.prompt])
    assert generate(styled, features, decoding, apply_style=False) == expected
    assert generate(styled, features, decoding) != expected


def test_a_request_far_over_the_cache_budget_is_rejected_and_the_others_run_in_turn(backend, monkeypatch):
    budget = 30 * backend.cache_bytes_per_token
    monkeypatch.setattr("paracap.engine.native.kv_cache_budget.CPU_CACHE_BYTES", budget)
    engine, outputs = NativeEngine(backend, 4, limits=RequestLimits(100, 4)), []
    requests = [
        create_request(0, num_beams=8),
        create_request(1, prompt="x" * 100),
        *map(create_request, "23"),
    ]
    for request in requests:
        engine.add_request(request)
    for _ in range(12):
        outputs += engine.step()
        assert len(engine.running) <= 1
    assert "KV cache" in str(outputs[0].error) and "The limit is 100" in str(outputs[1].error)
    assert [len(output.captions[0].tokens) for output in outputs[2:]] == [6, 6]


@pytest.mark.parametrize(("prefill_threshold", "expected_step"), [(0, 2), (0.5, 4), (1, 8)])
def test_a_waiting_request_starts_once_prefill_threshold_of_the_batch_is_free(
    backend, prefill_threshold, expected_step
):
    engine = NativeEngine(backend, 4, prefill_threshold)
    for index, length in enumerate([2, 4, 8, 8, 8]):
        engine.add_request(create_request(index, length=length))
    for _ in range(expected_step):
        engine.step()
        assert "4" in engine.waiting
    engine.step()
    assert "4" in engine.running


def test_pixels_are_released_once_they_are_encoded(backend):
    engine, pixels = NativeEngine(backend, 1), backend.prepare(SMALL_IMAGE)
    reference = weakref.ref(pixels["pixel_values"])
    engine.add_request(create_request(0, PreprocessedImage(pixels)))
    del pixels
    engine.step()
    assert engine.running and reference() is None


def test_an_aborted_request_is_released_while_the_engines_thread_is_busy(backend):
    thread, blocked, resumed = EngineThread(lambda: NativeEngine(backend, 4)), Event(), Event()
    thread.add_request(create_request(0), lambda _: blocked.set() or resumed.wait(30))
    assert blocked.wait(30)
    reference = weakref.ref(request := create_request(1))
    thread.add_request(request, print)
    del request
    thread.abort("1")
    assert reference() is None
    resumed.set()
    thread.close()


def test_trigram_penalty_skips_token_ids_beyond_the_tokenizer(tmp_path):
    vocabulary = load_backend(tiny_vlm.write_model(tmp_path)).vocabulary
    padding_id = len(vocabulary.pieces) + 3
    *tokens, _ = vocabulary.encode(["the grass is the grass"])[0]
    scores = TrigramPenalty(vocabulary, 2)(
        torch.tensor([[0, padding_id, *tokens]]), torch.zeros(1, padding_id + 1)
    )
    assert scores[0, tokens[2]] == scores.sum() == -2


def test_openai_penalties_follow_the_documented_formula():
    scores = OpenAIPenalties(presence=0.5, frequency=1)(torch.tensor([[0, 1, 2, 1]]), torch.zeros(1, 4))
    assert scores.tolist() == [[0, -2.5, -1.5, 0]]
