"""The base class of the LSTM decoders. Each defines one step, which training and decoding both run."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel

from paracap.models.backend import DecodeState
from paracap.models.encoder_decoder.decoder import DecoderInputs

State = tuple[Tensor, ...]  # Each has one row for each text.


class RecurrentConfig(PreTrainedConfig):
    vocab_size: int = 4000
    hidden_size: int = 512
    embedding_size: int = 256
    dropout: float = 0.3
    bos_token_id: int = 0
    eos_token_id: int = 0


class RecurrentDecoder(PreTrainedModel):
    config_class: type[RecurrentConfig]

    def __init__(self, config: RecurrentConfig):
        super().__init__(config)
        self.embedding = nn.Embedding(config.vocab_size, config.embedding_size)
        self.dropout = nn.Dropout(config.dropout)
        self.head = nn.Linear(config.hidden_size, config.vocab_size)

    @classmethod
    def register(cls) -> None:
        AutoConfig.register(cls.config_class.model_type, cls.config_class)
        AutoModelForCausalLM.register(cls.config_class, cls)

    def _init_weights(self, module: nn.Module) -> None:
        # transformers' default, a standard deviation of 0.02, makes an LSTM's activations vanish.
        if isinstance(module, nn.Linear | nn.Embedding | nn.LSTMCell | nn.LayerNorm):
            module.reset_parameters()

    def init_state(self, image_embeds: Tensor) -> State:
        """Return the state before the first token, given (images, vectors, width)."""
        raise NotImplementedError

    def forward_step(self, input_ids: Tensor, state: State) -> tuple[Tensor, State]:
        """Process one token per row. Return the input of `apply_lm_head`, and the next state."""
        raise NotImplementedError

    def apply_lm_head(self, output: Tensor) -> Tensor:
        return self.head(self.dropout(output))

    def compute_logits(self, image_embeds: Tensor, texts: DecoderInputs) -> Tensor:
        state = tuple(tensor[texts.image_indices] for tensor in self.init_state(image_embeds))
        return self.apply_lm_head(
            unroll_steps(self.forward_step, texts.input_ids, texts.attention_mask, state)
        )

    def prefill(self, image_embeds: Tensor, num_beams: int, max_new_tokens: int) -> DecodeState:
        state = tuple(tensor.repeat_interleave(num_beams, dim=0) for tensor in self.init_state(image_embeds))
        return _DecodeState(self, state)


def unroll_steps(
    step: Callable[[Tensor, State], tuple[Tensor, State]], inputs: Tensor, mask: Tensor, state: State
) -> Tensor:
    """Run `step` over right-padded `inputs`. Return its outputs where `mask` is true, in row-major order."""
    # Longest first, so that the unfinished sequences are always the top rows.
    order = mask.sum(1).argsort(descending=True, stable=True)
    state, outputs, row_counts = tuple(tensor[order] for tensor in state), [], mask.sum(0)
    for column, row_count in zip(inputs[order].T, row_counts.tolist(), strict=True):
        if row_count < len(state[0]):
            state = tuple(tensor[:row_count] for tensor in state)
        output, state = step(column[:row_count], state)
        outputs.append(output)
    # Not through `pad_sequence`, whose backward pass copies the whole batch once for each step.
    indices = order.argsort()[:, None] + row_counts.cumsum(0) - row_counts  # (sequences, length)
    return torch.cat(outputs).index_select(0, indices[mask])


@dataclass
class _DecodeState:
    decoder: RecurrentDecoder
    state: State

    def step(self, input_ids: Tensor) -> Tensor:
        output, self.state = self.decoder.forward_step(input_ids, self.state)
        return self.decoder.apply_lm_head(output)

    def select(self, rows: Tensor) -> None:
        self.state = tuple(torch.index_select(tensor, 0, rows.flatten()) for tensor in self.state)
