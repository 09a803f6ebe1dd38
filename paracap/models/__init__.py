"""Every model, behind the interface in `backend.py`. Importing this registers the Auto classes."""

from paracap.models import encoder_decoder

__all__ = ["encoder_decoder"]
