"""Train the connector and a LoRA with transformers' Trainer. The same command resumes.

python examples/transformers_trainer.py DATA OUTPUT_DIRECTORY [ENCODER LM]
"""

import sys
from pathlib import Path

from transformers import Trainer, TrainingArguments

from vlm_encoder import VisionLanguageModel, read_samples


def main(data, output_directory, *bases):
    vlm = VisionLanguageModel.from_parts(*bases)
    vlm.add_lora("lm")
    samples = read_samples(data)
    arguments = TrainingArguments(
        output_directory,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        learning_rate=1e-3,
        num_train_epochs=1,
        save_steps=100,
        dataloader_num_workers=2,
        use_cpu=vlm.device.type == "cpu",
    )
    trainer = Trainer(vlm, arguments, data_collator=vlm.create_collator(max_length=2048), train_dataset=samples)
    with vlm.fast():
        trainer.train(resume_from_checkpoint=any(Path(output_directory).glob("checkpoint-*")))
    trainer.save_model()  # VisionLanguageModel.from_pretrained loads this directory, and each checkpoint


if __name__ == "__main__":  # DataLoader workers import this file
    main(*sys.argv[1:])
