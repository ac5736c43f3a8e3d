"""Plug the encoder into your own LM, and train the connector in your own loop.

python examples/plug_in.py [ENCODER LM]
"""

import sys

import torch
from PIL import Image
from transformers import AutoModelForCausalLM, AutoTokenizer

from vlm_encoder import Sample, VisionLanguageModel, defaults

encoder, name = sys.argv[1:] or (defaults.ENCODER, defaults.LM)
lm = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).requires_grad_(False)
tokenizer = AutoTokenizer.from_pretrained(name)
vlm = VisionLanguageModel.from_parts(encoder, lm, tokens=4, tokenizer=tokenizer)

images = {color: Image.new("RGB", (224, 224), color) for color in ("red", "blue")}
batch = [Sample.pair(image, f"It is {color}.") for color, image in images.items()]
optimizer = torch.optim.AdamW(vlm.connector.parameters(), lr=1e-3, betas=(0.8, 0.95))
with vlm.fast():
    for step in range(30):
        loss = vlm(batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 10 == 0:
            print(f"loss {loss.item():.3f}")

# The LM is still yours: it takes the image as embeddings.
inputs = vlm.embed([{"role": "user", "content": [{"type": "image", "image": images["red"]}]}])
print(tokenizer.decode(lm.generate(**inputs, max_new_tokens=8, do_sample=False)[0], skip_special_tokens=True))
