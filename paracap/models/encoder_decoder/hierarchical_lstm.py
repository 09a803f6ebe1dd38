"""The hierarchical decoder of Krause et al. 2017.

Regions are max-pooled into one vector. For each sentence, a sentence LSTM gives a topic and the
probability of stopping, and a two-layer word LSTM writes the sentence from its topic. Stopping is
expressed as the probability of the EOS token after a period, so the model is an ordinary
distribution over tokens, and the usual loss and search apply.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from paracap.models.encoder_decoder.decoder import DecoderInputs, build_length_mask
from paracap.models.encoder_decoder.recurrent import RecurrentConfig, RecurrentDecoder, State, unroll_steps


class HierarchicalLSTMConfig(RecurrentConfig):
    model_type = "paracap-hierarchical-lstm"
    sentence_end_ids: list[int] | None = None


class HierarchicalLSTMDecoder(RecurrentDecoder):
    config_class = HierarchicalLSTMConfig

    def __init__(self, config: HierarchicalLSTMConfig):
        super().__init__(config)
        width, embedding = config.hidden_size, config.embedding_size
        self.sentence_cell = nn.LSTMCell(width, width)
        self.stop = nn.Linear(width, 1)
        self.topic = nn.Sequential(
            nn.Linear(width, width), nn.ReLU(), nn.Linear(width, embedding), nn.LayerNorm(embedding)
        )
        self.lower_cell = nn.LSTMCell(embedding, width)
        self.upper_cell = nn.LSTMCell(width, width)
        self.post_init()

    def init_state(self, image_embeds: Tensor) -> State:
        pooled = image_embeds.amax(1)
        return pooled, *[torch.zeros_like(pooled, dtype=self.stop.bias.dtype)] * 6

    def forward_step(self, input_ids: Tensor, state: State) -> tuple[Tensor, State]:
        pooled, *cells = state
        is_boundary = self._find_boundaries(input_ids)
        if len(rows := is_boundary.nonzero()[:, 0]):
            sentence = self.sentence_cell(pooled[rows], (cells[0][rows], cells[1][rows]))
            restarted = *sentence, *self._init_word_state(sentence[0])
            cells = [
                old.index_copy(0, rows, new.to(old.dtype)) for old, new in zip(cells, restarted, strict=True)
            ]
        input_ids = input_ids.masked_fill(is_boundary, self.config.bos_token_id)
        hidden, words = self._forward_token(input_ids, tuple(cells[2:]))
        output = torch.cat([hidden, self.stop(cells[0]), is_boundary[:, None]], dim=1)
        return output, (pooled, *cells[:2], *words)

    def compute_logits(self, image_embeds: Tensor, texts: DecoderInputs) -> Tensor:
        """Equal to `forward_step` over each text, with all of the batch's sentences processed in parallel."""
        is_boundary = self._find_boundaries(texts.input_ids) & texts.attention_mask
        sentence_counts = is_boundary.sum(1)
        pooled, *sentence = (tensor[texts.image_indices] for tensor in self.init_state(image_embeds)[:3])
        states = []
        for _ in range(int(sentence_counts.max())):
            sentence = self.sentence_cell(pooled, tuple(sentence))
            states.append(sentence[0])
        sentence_states = torch.stack(states, dim=1)[build_length_mask(sentence_counts)]

        is_boundary = is_boundary[texts.attention_mask]
        input_ids = texts.input_ids[texts.attention_mask].masked_fill(is_boundary, self.config.bos_token_id)
        sentence_indices = is_boundary.cumsum(0) - 1
        mask = build_length_mask(sentence_indices.bincount())
        sentences = input_ids.new_zeros(mask.shape).masked_scatter(mask, input_ids)
        hidden = unroll_steps(self._forward_token, sentences, mask, self._init_word_state(sentence_states))
        stop = self.stop(sentence_states).index_select(0, sentence_indices)
        return self.apply_lm_head(torch.cat([hidden, stop, is_boundary[:, None]], dim=1))

    def apply_lm_head(self, output: Tensor) -> Tensor:
        words, is_boundary = super().apply_lm_head(output[:, :-2]).float(), output[:, -1:] > 0
        stop = output[:, -2:-1].float()
        is_eos = torch.arange(words.shape[1], device=words.device) == self.config.eos_token_id
        continue_log_probs = words.masked_fill(is_eos, -torch.inf).log_softmax(1) + F.logsigmoid(-stop)
        return torch.where(is_boundary, torch.where(is_eos, F.logsigmoid(stop), continue_log_probs), words)

    def _find_boundaries(self, input_ids: Tensor) -> Tensor:
        boundary_ids = [self.config.bos_token_id, *(self.config.sentence_end_ids or [])]
        return torch.isin(input_ids, input_ids.new_tensor(boundary_ids))

    def _init_word_state(self, sentence_state: Tensor) -> State:
        return self._run_word_lstm(self.topic(sentence_state), (torch.zeros_like(sentence_state),) * 4)

    def _forward_token(self, input_ids: Tensor, words: State) -> tuple[Tensor, State]:
        words = self._run_word_lstm(self.dropout(self.embedding(input_ids)), words)
        return words[2], words

    def _run_word_lstm(self, word: Tensor, words: State) -> State:
        lower = self.lower_cell(word, words[:2])
        return *lower, *self.upper_cell(lower[0], words[2:])


HierarchicalLSTMDecoder.register()
