"""Encoder-decoder models: a vision encoder, a projection (the bridge) and a text decoder."""

from paracap.models.encoder_decoder import hierarchical_lstm, lstm, lstm_attention, model

__all__ = ["hierarchical_lstm", "lstm", "lstm_attention", "model"]
