"""The model in an unmodified `transformers.Trainer`."""

import logging

import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch.optim.optimizer import register_optimizer_step_pre_hook

from tests import tiny
from tests.integration.test_devices import CUDA
from tests.reference import create_mixed_conversations, load_model
from vlm_encoder import InputError, Sample, read_samples, train


@pytest.fixture(scope="module")
def tied_lm(tmp_path_factory):
    directory = tmp_path_factory.mktemp("tied")
    tiny.create_lm(tie_word_embeddings=True).save_pretrained(directory)
    return directory


@pytest.fixture
def create_tunable_vlm(create_vlm, tied_lm):
    def create_model(mode, device="cpu"):
        vlm = create_vlm(lm=tied_lm, device=device)
        torch.manual_seed(0)
        if mode == "lora":
            vlm.add_lora("encoder", 2)
            vlm.add_lora("lm", 2)
        elif mode == "full":
            vlm.lm.requires_grad_(True)
        with torch.no_grad():  # makes LoRA's gradients nonzero, and marks the connector as trained
            for parameter in filter(lambda parameter: parameter.requires_grad, vlm.parameters()):
                parameter.add_(0.02 * torch.randn_like(parameter))
        return vlm

    return create_model


def create_trainer(vlm, samples, directory, compute_metrics=None, **options):
    defaults = dict(use_cpu=vlm.device.type == "cpu", disable_tqdm=True, dataloader_pin_memory=False)
    arguments = transformers.TrainingArguments(str(directory), **defaults | options)
    return transformers.Trainer(
        vlm, arguments, vlm.create_collator(), samples, samples, compute_metrics=compute_metrics
    )


@pytest.mark.parametrize("mode", ["connector", "lora", "full"])
def test_gradient_equals_that_of_train(mode, create_tunable_vlm, images, tmp_path, monkeypatch):
    monkeypatch.setattr("vlm_encoder.training.trainer.MAX_GRADIENT_NORM", 1e9)
    samples = list(map(Sample, create_mixed_conversations(images)))

    def record_gradients(vlm, run):
        gradients = {}

        def copy_gradients(*_):
            gradients.update({name: p.grad.clone() for name, p in vlm.named_parameters() if p.grad is not None})

        with register_optimizer_step_pre_hook(copy_gradients):
            run(vlm)
        return gradients

    train_options = {"connector": {}, "lora": {"lora": "both"}, "full": {"full": "lm"}}[mode]
    expected = record_gradients(
        create_tunable_vlm(mode), lambda vlm: train(vlm, samples, tmp_path / "run", steps=1, **train_options)
    )
    options = dict(per_device_train_batch_size=2, gradient_accumulation_steps=4, max_steps=1, max_grad_norm=0)
    actual = record_gradients(
        create_tunable_vlm(mode),
        lambda vlm: create_trainer(vlm, samples, tmp_path / "trainer", gradient_checkpointing=True, **options).train(),
    )
    assert len(expected) >= 4 and all(gradient.any() for gradient in expected.values())
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize("device", ["cpu", CUDA])
@pytest.mark.parametrize(("mode", "num_workers"), [("connector", 0), ("lora", 2), ("full", 0)])
def test_trainer_evaluates_checkpoints_and_resumes(
    device, mode, num_workers, create_tunable_vlm, pairs, tmp_path, caplog
):
    samples, vlm, recomputations = read_samples(pairs), create_tunable_vlm(mode, device), []
    options = dict(per_device_train_batch_size=4, gradient_accumulation_steps=2, gradient_checkpointing=True)
    options |= dict(max_steps=6, save_steps=3, eval_strategy="steps", eval_steps=3, per_device_eval_batch_size=32)
    options |= dict(
        learning_rate=1e-2, dataloader_num_workers=num_workers, dataloader_persistent_workers=num_workers > 0
    )
    initial_loss = vlm(samples).loss.item()
    trainer = create_trainer(vlm, samples, tmp_path / "first", **options)
    query_layer = vlm.lm.model.layers[0].self_attn.q_proj
    with vlm.fast(), query_layer.register_forward_pre_hook(lambda *_: recomputations.append(torch.is_grad_enabled())):
        trainer.train()
    assert sum(recomputations) == 2 * 12  # each micro-batch runs twice
    final_loss = vlm(samples).loss.item()
    assert trainer.evaluate()["eval_loss"] == pytest.approx(final_loss, rel=1e-5)
    assert final_loss < initial_loss - 0.05

    checkpoint = tmp_path / "first" / "checkpoint-6"
    assert load_model(checkpoint, device=device)(samples).loss.item() == pytest.approx(final_loss, rel=1e-5)
    tensor_names = [name for path in checkpoint.rglob("*.safetensors") for name in load_file(path)]
    base_names = [name for name in tensor_names if ("layers." in name or "blocks." in name) and "lora_" not in name]
    assert bool(base_names) == (mode == "full")

    resumed = create_tunable_vlm(mode, device)
    logging.getLogger("transformers").addHandler(caplog.handler)
    try:
        with resumed.fast():
            create_trainer(resumed, samples, tmp_path / "second", **options).train(str(tmp_path / "first/checkpoint-3"))
    finally:
        logging.getLogger("transformers").removeHandler(caplog.handler)
    assert "keys in the checkpoint" not in caplog.text
    torch.testing.assert_close(
        resumed.state_dict(), vlm.state_dict(), **{"rtol": 0, "atol": 0 if device == "cpu" else 1e-3}
    )
    assert resumed.lm.lm_head.weight is resumed.lm.model.embed_tokens.weight


def test_metrics_get_logits_aligned_with_labels(vlm, pairs, tmp_path):
    def compute_metrics(prediction):
        logits, labels = torch.tensor(prediction.predictions), torch.tensor(prediction.label_ids)
        return {"recomputed": torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten()).item()}

    samples = read_samples(pairs)
    metrics = create_trainer(vlm, samples, tmp_path, compute_metrics, per_device_eval_batch_size=5).evaluate()
    assert metrics["eval_recomputed"] == pytest.approx(vlm(samples).loss.item(), rel=1e-5)


@pytest.mark.parametrize("processing_class", ["processor", "tokenizer"])
def test_save_model_writes_beside_checkpoints_but_not_over_other_models(processing_class, vlm, bases, pairs, tmp_path):
    samples = read_samples(pairs)
    options = dict(max_steps=2, eval_strategy="steps", eval_steps=1, save_steps=1, load_best_model_at_end=True)
    trainer = create_trainer(vlm, samples, tmp_path / "out", **options)
    trainer.processing_class = getattr(vlm, processing_class)
    trainer.train()
    trainer.save_model()
    assert load_model(tmp_path / "out")(samples).loss.item() == pytest.approx(vlm(samples).loss.item(), rel=1e-6)
    vlm.connector.output.bias.data += 1
    vlm.save_pretrained(tmp_path / "out")
    assert torch.equal(
        load_file(tmp_path / "out/model.safetensors")["connector.output.bias"], vlm.connector.output.bias
    )
    with pytest.raises(InputError, match="belongs to another model"):
        trainer.save_model(str(bases[1]))
