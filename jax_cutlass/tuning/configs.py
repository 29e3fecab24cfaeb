"""Reads the name of a config of any operation."""

from jax_cutlass.attention.configs import PREFIX, AttentionConfig
from jax_cutlass.plan.config import Config

AnyConfig = Config | AttentionConfig


def parse(name: str) -> AnyConfig:
    return AttentionConfig.parse(name) if name.startswith(PREFIX) else Config.parse(name)


def is_collective(config: AnyConfig) -> bool:
    return isinstance(config, Config) and bool(config.collective)
