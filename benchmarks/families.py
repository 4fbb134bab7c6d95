"""The layers of the model families that kdtr serves, with a well-known checkpoint's sizes."""

from typing import NamedTuple


class Attention(NamedTuple):
    heads: int
    kv_heads: int  # 0 for MLA
    size: int
    v_dim: int = 0  # of MLA
    window: int | None = None
    softcap: float | None = None
    sinks: float | None = None

    def shard(self, ranks: int) -> "Attention | None":
        """One rank's part, if the heads divide. Ranks share a key head if there are too few."""
        if self.heads % ranks or (self.kv_heads % ranks and ranks % self.kv_heads):
            return None
        return self._replace(heads=self.heads // ranks, kv_heads=-(-self.kv_heads // ranks))

    @property
    def cache_row(self) -> tuple[int, ...]:
        return (self.kv_heads, self.size) if self.kv_heads else (self.size,)


class Recurrent(NamedTuple):
    key_heads: int
    heads: int
    key_size: int = 128
    value_size: int = 128
    channel_g: bool | None = None

    def shard(self, ranks: int) -> "Recurrent | None":
        if self.key_heads % ranks:
            return None
        return self._replace(key_heads=self.key_heads // ranks, heads=self.heads // ranks)


ATTENTION = {
    "DeepSeek-V2-Lite": Attention(16, 0, 576, 512),
    "DeepSeek-V3": Attention(128, 0, 576, 512),
    "Kimi K2": Attention(64, 0, 576, 512),
    "Mistral 4": Attention(32, 0, 320, 256),
    "MiniCPM3": Attention(40, 0, 288, 256),
    "Gemma 2B": Attention(8, 1, 256),
    "Gemma 7B": Attention(16, 16, 256),
    "Gemma 2 9B": Attention(16, 8, 256, window=4096, softcap=50),
    "Gemma 2 27B": Attention(32, 16, 128, softcap=50),
    "Gemma 3 4B": Attention(8, 4, 256, window=1024),
    "Gemma 3 27B": Attention(32, 16, 128, window=1024),
    "Gemma 4, full layers": Attention(32, 4, 512),
    "GPT-2": Attention(12, 12, 64),
    "GPT-NeoX 20B": Attention(64, 64, 96),
    "Pythia 2.8B": Attention(32, 32, 80),
    "gpt-oss, full layers": Attention(64, 8, 64, sinks=0),
    "gpt-oss, window layers": Attention(64, 8, 64, window=128, sinks=0),
    "Granite 3 2B": Attention(32, 8, 64),
    "Llama 3 8B, Mixtral, Qwen3 8B": Attention(32, 8, 128),
    "Llama 3 70B": Attention(64, 8, 128),
    "OpenLLaMA 3B": Attention(32, 32, 100),
    "SmolLM2 135M": Attention(9, 3, 64),
    "Mistral 7B": Attention(32, 8, 128, window=4096),
    "OLMo 2 7B": Attention(32, 32, 128),
    "Phi-3 mini": Attention(32, 32, 96, window=2047),
    "Qwen2.5 7B": Attention(28, 4, 128),
    "Qwen3 235B": Attention(64, 4, 128),
    "SmolLM3": Attention(16, 4, 128),
    "Qwen3.5 9B": Attention(16, 4, 256),
    "Qwen3.5 27B": Attention(24, 4, 256),
    "Qwen3-Next, Qwen3.5 35B": Attention(16, 2, 256),
}
RECURRENT = {
    "Qwen3.5 9B": Recurrent(16, 32),  # and Qwen3-Next
    "Qwen3.5 27B": Recurrent(16, 48),
    "Kimi Linear": Recurrent(32, 32, channel_g=True),
    "OLMo Hybrid": Recurrent(30, 30, 96, 192),
}
# The smallest, one whose rows are misaligned, the commonest and the largest.
VOCABULARIES = {"Mistral 7B": 32_000, "GPT-2": 50_257, "Qwen3": 151_936, "Gemma 3": 262_208}
# For whole steps: the vocabulary, the cache's tensors and the recurrent layers.
STEPS = {
    "Llama 3 70B": (128_256, 160, 0),
    "Kimi K2": (163_840, 61, 0),
    "Qwen3.5 9B": (248_320, 16, 24),
}
