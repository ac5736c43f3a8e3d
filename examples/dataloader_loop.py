"""Train the connector in a plain PyTorch loop, with worker processes that decode, tokenize and pack.

python examples/dataloader_loop.py DATA OUTPUT_DIRECTORY [ENCODER LM]
"""

import sys

import torch
from torch.utils.data import DataLoader

from vlm_encoder import ImageGroupedSampler, VisionLanguageModel, read_samples


def main(data, output_directory, *bases):
    vlm = VisionLanguageModel.from_parts(*bases)
    samples = read_samples(data)
    collator = vlm.create_collator(max_length=2048)
    loader = DataLoader(
        samples, batch_size=10, sampler=ImageGroupedSampler(samples), collate_fn=collator, num_workers=2
    )
    optimizer = torch.optim.AdamW(vlm.connector.parameters(), lr=1e-3, betas=(0.8, 0.95))
    with vlm.fast():
        for step, batch in enumerate(loader):
            loss = vlm(**batch).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            if step % 10 == 0:
                print(f"step {step}: loss {loss.item():.3f}")
    vlm.save_pretrained(output_directory)


if __name__ == "__main__":  # DataLoader workers import this file
    main(*sys.argv[1:])
