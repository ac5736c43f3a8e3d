#!/usr/bin/env bash
# LLaVA-1.5's two stages at 7B, with LoRA in the second. docs/training.md has the memory that they need.
# usage: stages.sh CAPTIONS.json CONVERSATIONS.json IMAGE_FOLDER LM
set -euo pipefail

accelerate launch --multi_gpu -m vlm_encoder train "$1" --images "$3" --out runs/llava-stage-1 \
  --encoder openai/clip-vit-large-patch14-336 --lm "$4" --tokens 576 --fit pad \
  --epochs 1 --batch-size 256 --lr 1e-3

accelerate launch --config_file "$(dirname "$0")/fsdp.yaml" -m vlm_encoder train "$2" --images "$3" \
  --init runs/llava-stage-1 --out runs/llava-stage-2 --lora lm --lora-rank 128 \
  --epochs 1 --batch-size 128 --lr 2e-5 --lm-lr 2e-4 --gradient-checkpointing
