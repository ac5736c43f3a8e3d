"""LLaVA's two stages: the connector on captions, then LoRA on the LM.

python examples/train.py DATA OUTPUT_DIRECTORY [ENCODER LM]
"""

import sys
from pathlib import Path

from vlm_encoder import VisionLanguageModel, evaluate, train

data, output_directory, *bases = sys.argv[1:]
vlm = VisionLanguageModel.from_parts(*bases)
print(train(vlm, data, Path(output_directory, "connector"), epochs=1))
print(train(vlm, data, Path(output_directory, "lora"), epochs=1, lora="lm"))

result = evaluate(VisionLanguageModel.from_pretrained(Path(output_directory, "lora")), data, max_new_tokens=20)
print(f"on the training data: loss {result.loss:.3f}, CIDEr {result.cider:.1f}")
