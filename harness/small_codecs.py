"""A node file: loaders of small random text encoders and VAEs, as ComfyUI builds the real ones only at full size."""

import zlib
from types import SimpleNamespace

import torch
import torch.nn.functional as F


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


class TextEncoder:
    def __init__(self, width):
        self.width = width

    def tokenize(self, text, **_):
        return [zlib.crc32(word.encode()) for word in text.split()[:16]] or [0]

    def encode_from_tokens_scheduled(self, tokens):
        return [[torch.stack([noise(self.width, seed=token) for token in tokens])[None], {}]]


class VideoVae:
    def __init__(self, channels, stride):
        self.colours, self.stride, self.latent_channels = noise(channels, 3) * channels**-0.5, stride, channels

    def spacial_compression_encode(self):
        return self.stride

    def encode(self, images):
        pooled = F.avg_pool2d(images[::4].movedim(-1, 1), self.stride)
        return torch.einsum("tkhw,ck->cthw", pooled, self.colours)[None]

    def decode(self, latent):
        enlarged = F.interpolate(latent.float().cpu(), scale_factor=(1, self.stride, self.stride))
        return (enlarged.movedim(1, -1) @ self.colours).sigmoid()


class WrapperVae(VideoVae):
    dtype = torch.float32

    def to(self, _device):
        return self

    def decode(self, latent, **_):
        return 2 * super().decode(latent).movedim(-1, 1) - 1


class AudioVae:
    audio_sample_rate = 32000

    def decode(self, latent):
        return torch.einsum("bcst,cn->btns", latent.float(), noise(32, 800)).flatten(1, 2)


class LtxAudioVae:
    latent_channels = 8
    first_stage_model = SimpleNamespace(
        latent_frequency_bins=16, output_sample_rate=48000, num_of_latents_from_frames=lambda frames, _rate: frames + 1
    )

    def decode(self, latent):
        return torch.einsum("bctf,cfns->btns", latent.float(), noise(8, 16, 1920, 2)).flatten(1, 2).tanh()


CODECS = {
    "umt5_xxl_fp8_e4m3fn_scaled.safetensors": TextEncoder(4096),
    "qwen3vl_32b_minimax_h3_nvfp4_awq.safetensors": TextEncoder(64),
    "qwen_2.5_vl_7b_fp8_scaled.safetensors": TextEncoder(256),
    "gemma_3_12B_it_fp4_mixed.safetensors": TextEncoder(512),
    "ltx-2.3-22b-dev-fp8.safetensors": LtxAudioVae(),
    "wan_2.1_vae.safetensors": VideoVae(16, 8),
    "Wan2_1_VAE_bf16.safetensors": WrapperVae(16, 8),
    "wan2.2_vae.safetensors": VideoVae(48, 16),
    "minimax_h3_video_vae_fp16.safetensors": VideoVae(24, 16),
    "minimax_h3_video_vae_int8_convrot.safetensors": VideoVae(24, 16),
    "minimax_h3_audio_vae_fp32.safetensors": AudioVae(),
}


class SmallCodec:
    RETURN_TYPES = ("*",)
    FUNCTION = "load"

    @classmethod
    def INPUT_TYPES(cls):  # noqa: N802
        return {"required": {"name": (list(CODECS),)}}

    def load(self, name):
        return (CODECS[name],)


class SmallWrapperText:
    RETURN_TYPES = ("*",)
    FUNCTION = "encode"

    @classmethod
    def INPUT_TYPES(cls):  # noqa: N802
        return {"required": {}}

    def encode(self):
        return ({"prompt_embeds": [noise(16, 4096)], "negative_prompt_embeds": [noise(1, 4096)]},)


NODE_CLASS_MAPPINGS = {"SmallCodec": SmallCodec, "SmallWrapperText": SmallWrapperText}
