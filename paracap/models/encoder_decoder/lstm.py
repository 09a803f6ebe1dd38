"""Show and Tell (Vinyals et al. 2015): an LSTM that reads the image once, before the first word."""

from torch import Tensor, nn

from paracap.models.encoder_decoder.recurrent import RecurrentConfig, RecurrentDecoder, State


class LSTMConfig(RecurrentConfig):
    model_type = "paracap-lstm"


class LSTMDecoder(RecurrentDecoder):
    config_class = LSTMConfig

    def __init__(self, config: LSTMConfig):
        super().__init__(config)
        self.as_word = nn.Sequential(
            nn.Linear(config.hidden_size, config.embedding_size), nn.LayerNorm(config.embedding_size)
        )
        self.cell = nn.LSTMCell(config.embedding_size, config.hidden_size)
        self.post_init()

    def _init_weights(self, module: nn.Module) -> None:
        super()._init_weights(module)
        if isinstance(module, nn.LSTMCell):  # A high forget-gate bias preserves the image's information.
            module.bias_hh.detach().chunk(4)[1].add_(3)

    def init_state(self, image_embeds: Tensor) -> State:
        return self.cell(self.as_word(image_embeds.mean(1)))

    def forward_step(self, input_ids: Tensor, state: State) -> tuple[Tensor, State]:
        hidden, cell = self.cell(self.dropout(self.embedding(input_ids)), state)
        return hidden, (hidden, cell)


LSTMDecoder.register()
