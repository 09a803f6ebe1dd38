"""Show, Attend and Tell (Xu et al. 2015): an LSTM with gated soft attention over the image."""

import torch
from torch import Tensor, nn

from paracap.models.encoder_decoder.recurrent import RecurrentConfig, RecurrentDecoder, State


class AttentionLSTMConfig(RecurrentConfig):
    model_type = "paracap-attention-lstm"
    attention_size: int = 256


class AttentionLSTMDecoder(RecurrentDecoder):
    config_class = AttentionLSTMConfig

    def __init__(self, config: AttentionLSTMConfig):
        super().__init__(config)
        width = config.hidden_size
        self.first_state = nn.Linear(width, 2 * width)
        self.key = nn.Linear(width, config.attention_size)
        self.query = nn.Linear(width, config.attention_size, bias=False)
        self.relevance = nn.Linear(config.attention_size, 1, bias=False)
        self.attention = nn.Softmax(dim=1)
        self.gate = nn.Linear(width, 1)
        self.cell = nn.LSTMCell(config.embedding_size + width, width)
        self.mix = nn.Linear(2 * width, width)
        self.post_init()

    def init_state(self, image_embeds: Tensor) -> State:
        hidden, cell = self.first_state(image_embeds.mean(1)).tanh().chunk(2, dim=1)
        return hidden, cell, self.key(image_embeds), image_embeds

    def forward_step(self, input_ids: Tensor, state: State) -> tuple[Tensor, State]:
        hidden, cell, keys, image_embeds = state
        scores = self.relevance((keys + self.query(hidden)[:, None]).tanh())  # (rows, vectors, 1)
        weights = self.attention(scores)
        context = self.gate(hidden).sigmoid() * (weights.mT @ image_embeds)[:, 0]
        word = self.dropout(self.embedding(input_ids))
        hidden, cell = self.cell(torch.cat([word, context], dim=1), (hidden, cell))
        return torch.cat([hidden, context], dim=1), (hidden, cell, keys, image_embeds)

    def apply_lm_head(self, output: Tensor) -> Tensor:
        return super().apply_lm_head(self.mix(self.dropout(output)).tanh())


AttentionLSTMDecoder.register()
