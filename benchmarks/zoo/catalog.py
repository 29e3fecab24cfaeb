"""The zoo's models, and their sizes."""

import pkgutil
from typing import Any, NamedTuple

from zoo.model import Size

_FEW_LAYERS = 2


class Entry(NamedTuple):
    """One model. `builder` names a function from a size to the model, whose module is imported only on use."""

    title: str
    builder: str
    full: Size

    @property
    def imported(self) -> bool:
        """Returns whether the model comes from another package."""
        return self.builder.startswith("zoo.from_")

    @property
    def small(self) -> Size:
        """Returns a size with few layers. The vocabulary shrinks with them, so the head keeps its share of the work."""
        cut = self.full.vocabulary * (self.full.layers - _FEW_LAYERS) // self.full.layers
        # The cut is a multiple of 128, so an unaligned vocabulary stays unaligned.
        return self.full._replace(layers=_FEW_LAYERS, vocabulary=self.full.vocabulary - cut // 128 * 128)

    @property
    def tiny(self) -> Size:
        """Returns the small size with a batch that a CPU can train on."""
        return self.small._replace(batch=2, length=64)

    def build(self, size: Size) -> Any:
        """Returns a `Model`, or for an entry of `DECODERS` a `Decoder`."""
        return pkgutil.resolve_name(self.builder)(size)


MODELS = {
    "llama": Entry("Llama-3.2 1B", "zoo.language:llama", Size(16, 4, 2048, 128256)),
    "llama-scan": Entry("Llama-3.2 1B under `scan`", "zoo.language:scanned_llama", Size(16, 4, 2048, 128256)),
    "narrow": Entry("a Llama of width 1024", "zoo.language:narrow_llama", Size(14, 8, 1024, 151936)),
    "qwen3": Entry("Qwen3 0.6B, scores by `einsum`", "zoo.language:qwen3", Size(28, 8, 1024, 151936)),
    "gemma2": Entry("Gemma-2 2B, soft-capped attention", "zoo.language:gemma2", Size(12, 2, 2048, 256128)),
    "gpt2": Entry("GPT-2 small, Flax's attention", "zoo.language:gpt2", Size(12, 8, 1024, 50304)),
    "gpt2-cudnn": Entry("GPT-2 small, cuDNN's attention", "zoo.language:gpt2_with_cudnn", Size(12, 8, 1024, 50304)),
    "vit": Entry("ViT-B/16", "zoo.vision:vit", Size(12, 128, 224, 1000)),
    "resnet": Entry("ResNet-50", "zoo.vision:resnet", Size(6, 128, 224, 1000)),
    "convnext": Entry("ConvNeXt-T", "zoo.vision:convnext", Size(9, 128, 224, 1000)),
    "unet": Entry("a UNet's residual blocks", "zoo.vision:unet", Size(2, 32, 128, 0)),
    "keras-llama": Entry("keras-hub's Llama", "zoo.from_keras:llama", Size(4, 4, 2048, 32000)),
    "keras-gpt2": Entry("keras-hub's GPT-2", "zoo.from_keras:gpt2", Size(6, 8, 1024, 50257)),
    "keras-vit": Entry("keras-hub's ViT-B/16", "zoo.from_keras:vit", Size(6, 128, 224, 1000)),
    "gm-gemma2": Entry("`gemma`'s Gemma-2 2B", "zoo.from_gemma:gemma2", Size(4, 2, 2048, 32768)),
    "gm-gemma3": Entry("`gemma`'s Gemma-3 1B", "zoo.from_gemma:gemma3", Size(6, 4, 2048, 65536)),
    "gm-gemma4-moe": Entry("`gemma`'s Gemma-4 26B-A4B", "zoo.from_gemma:gemma4_moe", Size(2, 2, 2048, 16384)),
    "maxtext-llama": Entry("MaxText's Llama-3 8B", "zoo.from_maxtext:llama", Size(4, 4, 2048, 16384)),
    "maxtext-qwen3": Entry("MaxText's Qwen3 0.6B", "zoo.from_maxtext:qwen3", Size(8, 8, 1024, 32768)),
}
_ONE_8B = Size(32, 1, 1024, 128256)
DECODERS = {
    "1b": Entry("Llama-3.2 1B", "zoo.decoding:llama_1b", Size(16, 1, 1024, 128256)),
    "8b": Entry("Llama-3 8B", "zoo.decoding:llama_8b", _ONE_8B._replace(batch=16)),
    "8b-one": Entry("Llama-3 8B", "zoo.decoding:llama_8b", _ONE_8B),
    "8b-scan": Entry("Llama-3 8B under `scan`", "zoo.decoding:scanned_8b", _ONE_8B),
    "8b-int4": Entry("Llama-3 8B in int4", "zoo.decoding:int4_8b", _ONE_8B),
    "8b-int4-scan": Entry("Llama-3 8B in int4 under `scan`", "zoo.decoding:scanned_int4_8b", _ONE_8B),
    "qwen3": Entry("Qwen3 0.6B", "zoo.decoding:qwen3", Size(28, 8, 1024, 151936)),
    "gm-gemma3": Entry("`gemma`'s Gemma-3 1B", "zoo.from_gemma:gemma3_decoder", Size(26, 1, 1024, 262144)),
    "keras-llama": Entry("keras-hub's Llama", "zoo.from_keras:llama_decoder", Size(16, 1, 1024, 32000)),
}
