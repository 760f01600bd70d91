"""Whole models in Flax NNX and Optax, as their users write them, each also with jax_norms by hand.

Parameters are float32 and activations bfloat16. Every block is jitted, so it is traced only once.
"""

from benchmarks.models import convolutional, language, vision

MODELS = {
    "gpt2": language.gpt2,
    "qwen3": language.qwen3,
    "qwen3_grpo": language.qwen3_grpo,
    "gemma3": language.gemma3,
    "gemma3_distilled": language.gemma3_distilled,
    "vit": vision.vit,
    "dit": vision.dit,
    "vae_decoder": convolutional.vae_decoder,
    "resnet50": convolutional.resnet50,
}
"""Each function gives a `Model`, and with `small=True` one of the same build for tests."""
