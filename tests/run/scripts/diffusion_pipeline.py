"""A Stable Diffusion pipeline with small random weights, which is saved, loaded and moved to the GPU."""

import sys
from pathlib import Path

import torch
from diffusers import AutoencoderKL, DDPMScheduler, StableDiffusionPipeline, UNet2DConditionModel

device = "cuda" if torch.cuda.is_available() else "cpu"
folder = Path(sys.argv[1]).with_suffix("")
torch.manual_seed(0)
unet = UNet2DConditionModel(
    sample_size=8,
    block_out_channels=(8, 16),
    layers_per_block=1,
    down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
    up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
    cross_attention_dim=8,
    norm_num_groups=4,
)
vae = AutoencoderKL(block_out_channels=(8,), norm_num_groups=4)
scheduler = DDPMScheduler(steps_offset=1, clip_sample=False)
absent = {"text_encoder": None, "tokenizer": None, "safety_checker": None, "feature_extractor": None}
pipe = StableDiffusionPipeline(vae=vae, unet=unet, scheduler=scheduler, requires_safety_checker=False, **absent)
pipe.save_pretrained(folder)

pipe = StableDiffusionPipeline.from_pretrained(folder, **absent).to(device)
prompt, negative = torch.randn(2, 1, 5, 8).to(device)
options = {"prompt_embeds": prompt, "negative_prompt_embeds": negative, "num_inference_steps": 3, "output_type": "np"}
images = pipe(generator=torch.Generator().manual_seed(1), **options).images
again = [pipe(generator=torch.Generator(device).manual_seed(2), **options).images for _ in range(2)]
torch.save((pipe.device.type, [torch.from_numpy(images), bool((again[0] == again[1]).all())]), sys.argv[1])
