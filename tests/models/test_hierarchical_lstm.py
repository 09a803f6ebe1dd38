import torch

from paracap.models.encoder_decoder.decoder import DecoderInputs
from paracap.models.encoder_decoder.hierarchical_lstm import HierarchicalLSTMConfig, HierarchicalLSTMDecoder
from paracap.models.encoder_decoder.recurrent import RecurrentDecoder


def test_parallel_sentences_give_the_logits_and_gradients_of_sequential_steps():
    torch.manual_seed(0)
    config = HierarchicalLSTMConfig(vocab_size=6, hidden_size=8, embedding_size=8, sentence_end_ids=[1, 2])
    decoder = HierarchicalLSTMDecoder(config).eval()
    input_ids = torch.randint(1, 6, (7, 20)).index_fill(1, torch.tensor([0]), config.bos_token_id)
    mask = torch.arange(20) < torch.tensor([5, 20, 1, 12, 12, 2, 17])[:, None]
    texts = DecoderInputs(input_ids * mask, mask, torch.tensor([0, 0, 1, 2, 2, 2, 3]))
    images = torch.randn(4, 3, 8)

    def compute_logits_and_gradients(compute_logits):
        logits = compute_logits(decoder, images, texts)
        return logits, torch.autograd.grad(logits.log_softmax(1)[:, 3].sum(), list(decoder.parameters()))

    torch.testing.assert_close(
        compute_logits_and_gradients(HierarchicalLSTMDecoder.compute_logits),
        compute_logits_and_gradients(RecurrentDecoder.compute_logits),
    )
