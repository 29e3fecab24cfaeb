"""Reads the name of a config of any operation."""

from jax_cutlass.attention import configs as blocks
from jax_cutlass.attention.decoding import configs as splits
from jax_cutlass.attention.planned import PassConfig
from jax_cutlass.plan.config import Config

AnyConfig = Config | PassConfig


def parse(name: str) -> AnyConfig:
    if name.startswith(splits.PREFIX):
        return splits.DecodingConfig.parse(name)
    return blocks.AttentionConfig.parse(name) if name.startswith(blocks.PREFIX) else Config.parse(name)


def is_collective(config: AnyConfig) -> bool:
    return isinstance(config, Config) and bool(config.collective)
