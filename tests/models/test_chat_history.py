"""System messages and earlier turns, compared with transformers' own processor."""

from dataclasses import replace

import pytest
import torch
import transformers as hf

from paracap import Captioner
from paracap.common.messages import ChatPrompt, Message
from paracap.config.prompting import Prompting
from paracap.data.records import Record
from paracap.engine.native.offline import generate
from paracap.evaluation.predicting import predict
from paracap.features.batches import BatchReader
from paracap.models.backend import PromptError
from paracap.models.loading import load_backend
from tests import tiny, tiny_vlm
from tests.image_files import encode_image

IMAGE = tiny.create_image("red")
SYSTEM = Message("system", "the water is blue")
HISTORIES = [
    (SYSTEM,),
    (SYSTEM, Message("user", "the grass"), Message("assistant", "is green")),
    (Message("user", "the grass", has_image=True), Message("assistant", "is green")),
]


def build_stock_inputs(model_type, history, text):
    last_message = Message("user", text, not any(message.has_image for message in history))
    conversation = []
    for role, content, has_image in (*history, last_message):
        image_parts = [{"type": "image", "image": IMAGE}] if has_image else []
        conversation.append({"role": role, "content": [*image_parts, {"type": "text", "text": content}]})
    return tiny_vlm.create_reference_processor(model_type).apply_chat_template(
        conversation, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )


@torch.no_grad()
@pytest.mark.parametrize("model_type", ["idefics3", "qwen3_vl", "gemma3", "llava"])
def test_history_gives_stock_tokens_and_loss_in_captioning_and_evaluation(tmp_path, model_type):
    backend = load_backend(tiny_vlm.write_model(tmp_path, model_type))
    stock_model = hf.AutoModelForImageTextToText.from_pretrained(tmp_path)
    [answer_ids] = backend.vocabulary.encode(["red"])
    expected_tokens, expected_losses = [], []
    for history in HISTORIES:
        inputs = build_stock_inputs(model_type, history, "a")
        shape = inputs["input_ids"].shape
        expected_tokens.append(stock_model.generate(**inputs, max_new_tokens=8)[0, shape[1] :].tolist())
        for key in [key for key, value in inputs.items() if value.shape == shape]:
            suffix = answer_ids if key == "input_ids" else [int(key == "attention_mask")] * len(answer_ids)
            inputs[key] = torch.cat([inputs[key], torch.tensor([suffix])], dim=1)
        labels = torch.tensor([[-100] * shape[1] + answer_ids])
        expected_losses.append(float(stock_model(**inputs, labels=labels).loss) * len(answer_ids))

    prompts = [ChatPrompt("a", history) for history in HISTORIES]
    decoding = backend.resolve_decoding(max_new_tokens=8)
    shared_features = backend.encode([backend.prepare(IMAGE)]) * 3
    captions = generate(backend, shared_features, decoding, prompts)
    assert [caption.tokens for caption in captions] == expected_tokens
    records = [Record(str(h), encode_image(IMAGE), ("red",), ("a",), histories=(h,)) for h in HISTORIES]
    predictions = predict(BatchReader(backend), records, decoding, batch_size=3, seed=0).images
    assert [prediction.caption.tokens for prediction in predictions] == expected_tokens
    assert [prediction.loss.total for prediction in predictions] == pytest.approx(expected_losses, rel=1e-4)


@pytest.mark.parametrize(
    "guard",
    [
        "{% set messages = messages | rejectattr('role', 'eq', 'system') | list %}",
        "{{ raise_exception('no system role') if messages[0].role == 'system' else '' }}",
    ],
)
def test_system_text_joins_the_user_message_if_the_template_has_no_system_role(tmp_path, guard):
    backend = load_backend(tiny_vlm.write_model(tmp_path))
    family = replace(backend.family, chat_template=guard + backend.family.chat_template)
    with_system, merged = Captioner(replace(backend, family=family)).caption(
        [IMAGE] * 2, prompts=[ChatPrompt("a", (SYSTEM,)), f"{SYSTEM.text}\n\na"], max_new_tokens=12
    )
    assert with_system == merged


@pytest.mark.parametrize("model_type", ["idefics3", "qwen2_vl", "blip", "git", "florence2"])
def test_an_over_long_prompt_fails_alone_and_names_its_image(tmp_path, model_type):
    captioner = Captioner.from_pretrained(tiny_vlm.write_model(tmp_path, model_type))
    IMAGE.save(path := tmp_path / "long.png")
    lengths = {"min_new_tokens": 4, "max_new_tokens": 4}
    first, error, last = captioner.caption_each(
        [IMAGE, path, IMAGE], prompts=["a", "a " * 1500, "a"], **lengths
    )
    assert isinstance(error, PromptError) and "long.png" in str(error)
    assert [first] == [last] == captioner.caption(IMAGE, prompt="a", **lengths)


def test_system_prompt_is_saved_with_the_model_and_a_system_message_overrides_it(tmp_path):
    base = Captioner(load_backend(tiny_vlm.write_model(tmp_path / "base")))
    base.backend.with_prompting(Prompting(system_prompt=SYSTEM.text)).save(tmp_path / "saved")
    override = ChatPrompt("a", (Message("system", "red"),))
    expected = base.caption(
        [IMAGE] * 3, prompts=[ChatPrompt("a", (SYSTEM,)), override, "a"], max_new_tokens=12
    )
    captioner = Captioner.from_pretrained(tmp_path / "saved")
    assert captioner.caption([IMAGE] * 2, prompts=["a", override], max_new_tokens=12) == expected[:2]
    assert len(set(expected)) == 3
