"""The server's limits."""

MAX_BODY_BYTES = 32 << 20
MAX_UPLOAD_BYTES = 512 << 20  # Of all incomplete request bodies together.
MAX_PIXELS = 64_000_000
MAX_PROMPT_CHARACTERS = 32_000  # Of all messages together.
MAX_PROMPT_TOKENS = 8192  # With the image's. The attention mask is quadratic in it.
MAX_NEW_TOKENS = 1024
MAX_BEAMS = 8
MAX_CACHE_BUDGETS = 4  # A request that runs alone may use this many times a batch's KV cache budget.
IDLE_TIMEOUT_SECONDS = 10  # For the headers of a request, and for each chunk of its body.
BODY_TIMEOUT_SECONDS = 60
