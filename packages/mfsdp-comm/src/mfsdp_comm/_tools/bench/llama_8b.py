"""The shapes of Llama 3 8B, in the units that FSDP shards: each block, and the rest."""

NAME = "llama-8b"
HIDDEN = 4096
FFN = 14336
LAYERS = 32
VOCABULARY = 128256
HEAD_SIZE = 128
QUERIES_PER_KEY = 4

BLOCK: list[tuple[int, ...]] = [
    *[(HIDDEN,)] * 2,  # Norms.
    *[(HIDDEN, HIDDEN)] * 2,  # Query and output.
    *[(HIDDEN // QUERIES_PER_KEY, HIDDEN)] * 2,  # Key and value.
    *[(FFN, HIDDEN)] * 2,  # Gate and up.
    (HIDDEN, FFN),  # Down.
]
ROOT: list[tuple[int, ...]] = [(VOCABULARY, HIDDEN), (HIDDEN,), (VOCABULARY, HIDDEN)]
