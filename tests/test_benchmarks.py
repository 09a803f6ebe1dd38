from benchmarks.captioning import measure_captioning, wrap_captioner
from benchmarks.materials import GPT2_VOCABULARY, Materials, pad_vocabulary
from benchmarks.stock import Stock
from benchmarks.training import Job, train_with_paracap
from paracap import Captioner
from paracap.config.data import SourceSettings
from paracap.data.sources import open_corpus
from paracap.models.vocabulary import Vocabulary
from tests import tiny


def test_the_random_model_has_a_text_for_each_of_gpt2s_tokens():
    vocabulary = Vocabulary.train_bpe(pad_vocabulary(["a red circle"] * 2), GPT2_VOCABULARY)

    assert len(vocabulary.pieces) == GPT2_VOCABULARY
    assert vocabulary.decode([GPT2_VOCABULARY - 1]).isalpha()


def test_our_side_of_the_training_benchmark_runs(trained, format_1, tmp_path):
    records = list(open_corpus(str(trained.data), SourceSettings()).splits["train"])
    outcome = train_with_paracap(Job(format_1 / "lstm-model", records, 4, True, "fp32", tmp_path))
    assert outcome.seconds_a_step > 0 and not list(tmp_path.glob("checkpoint-*"))


def test_both_sides_of_the_captioning_benchmark_run_and_agree(trained, tmp_path):
    rows = list(
        measure_captioning(
            Materials.gather(str(trained.run), str(trained.data), tmp_path), photos=4, repeats=1
        )
    )
    assert "same tokens on 4 of 4" in rows[-1].format_cells()[-1]


def test_a_text_that_ends_at_once_has_the_same_tokens_on_both_sides(build, tmp_path):
    backend, photo = build(), tmp_path / "red.png"
    backend.model.decoder.transformer.ln_f.weight.data.zero_()  # Every token ties, and the first is the end.
    backend.save(tmp_path / "model")
    tiny.create_image("red").save(photo)

    actual = wrap_captioner(Captioner.from_pretrained(tmp_path / "model"))([photo], max_new_tokens=4)

    assert (
        actual
        == Stock(tmp_path / "model").caption([photo], max_new_tokens=4)
        == [[*backend.vocabulary.eos_token_ids]]
    )
