import logging
import shutil
from itertools import count
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from accelerate.tracking import GeneralTracker

from tests import tiny
from tests.reference import create_mixed_conversations, load_model, read_metrics, record_encoded_counts
from vlm_encoder import InputError, Sample, evaluate, read_samples, train
from vlm_encoder.data.synthetic import COLORS, generate_shape_images


def get_connector_weights(vlm):
    return torch.cat([tensor.flatten() for tensor in vlm.connector.state_dict().values()])


def test_model_learns_from_images_and_evaluation_shows_it(vlm, images, tmp_path):
    captions = [item.caption for item in generate_shape_images(16, 0)]
    samples = list(map(Sample.pair, images, captions, strict=True))
    train(vlm, samples, tmp_path / "run", steps=150, full="lm", lr=5e-3)
    result = evaluate(load_model(tmp_path / "run"), samples)
    assert result.exact_match > 90
    assert result.shuffled_loss > 5 * result.loss
    assert [case["answer"] for case in result.answers] == vlm.caption(images)
    assert evaluate(vlm, samples[:1]).shuffled_loss is None


def test_single_sample_trains_with_default_options(vlm, images, tmp_path):
    summary = train(vlm, [Sample.pair(images[0], "A red circle.")], tmp_path / "run")
    metrics = read_metrics(tmp_path / "run")
    assert len(metrics) == summary.steps > 10
    assert metrics[-1]["loss"] < metrics[0]["loss"]
    assert summary.val_loss is None


@pytest.mark.parametrize("optimizations", [True, False])
def test_micro_batches_are_bounded_and_do_not_change_the_gradient(optimizations, create_vlm, images, tmp_path):
    samples = list(map(Sample, create_mixed_conversations(images)))

    def run_with_limit(max_tokens):
        vlm, sizes = create_vlm(optimizations=optimizations), []
        vlm.lm.model.layers[0].register_forward_pre_hook(
            lambda _, inputs: sizes.append(inputs[0].shape[:2].numel()) if inputs[0].requires_grad else None
        )
        train(vlm, samples, tmp_path / str(max_tokens), steps=3, batch_size=7, micro_batch_tokens=max_tokens)
        return sizes, [(record["loss"], record["gradient_norm"]) for record in read_metrics(tmp_path / str(max_tokens))]

    (single_sizes, bounded_sizes, whole_sizes), curves = zip(*map(run_with_limit, (1, 100, 10_000)), strict=True)
    assert len(single_sizes) == 21 > len(bounded_sizes) > len(whole_sizes) == 3
    assert max(bounded_sizes) <= 100 < min(whole_sizes)
    assert np.allclose(curves, curves[0], rtol=1e-3)


def test_non_finite_step_is_not_applied(create_vlm, pairs, tmp_path):
    vlm, snapshots = create_vlm(precision="bfloat16"), []

    def inject_nan(gradient):
        snapshots.append(get_connector_weights(vlm))
        return gradient * torch.nan if len(snapshots) == 2 or len(snapshots) > 4 else gradient

    vlm.connector.output.bias.register_hook(inject_nan)
    assert train(vlm, pairs, tmp_path / "a", steps=4, warm_start=False).skipped_steps == 1
    assert not torch.equal(snapshots[0], snapshots[1])
    assert torch.equal(snapshots[1], snapshots[2])
    assert get_connector_weights(vlm).dtype == torch.float32
    with pytest.raises(InputError, match="not finite"):
        train(vlm, pairs, tmp_path / "b", steps=3)
    assert not (tmp_path / "b" / "vlm_config.json").exists()


def test_float16_trains_with_loss_scaling(create_vlm, pairs, tmp_path):
    for precision in ("float16", "float32"):
        train(create_vlm(precision=precision), pairs, tmp_path / precision, steps=2, warm_start=False)
    actual, expected = (read_metrics(tmp_path / name)[0]["gradient_norm"] for name in ("float16", "float32"))
    assert actual == pytest.approx(expected, rel=0.05)


def test_run_directory_has_the_best_weights(vlm, images, tmp_path):
    validation = [Sample.pair(images[0], "A blue square.")]
    options = dict(steps=12, val=validation, val_every=2, full="lm", lr=1e-2)
    summary = train(vlm, [Sample.pair(images[0], "A red circle.")], tmp_path / "run", **options)
    losses = [record["val_loss"] for record in read_metrics(tmp_path / "run") if "val_loss" in record]
    assert summary.val_loss == min(losses) < losses[-1]
    for model in (vlm, load_model(tmp_path / "run")):
        assert model(validation).loss.item() == pytest.approx(min(losses), rel=1e-4)


def test_warm_start_pretrains_only_untrained_connectors(create_vlm, tmp_path, caplog):
    items, colors, vlm = generate_shape_images(96, seed=0), list(COLORS), create_vlm()
    samples = [Sample.pair(item.image.reduce(4), item.caption) for item in items]
    train(vlm, samples, tmp_path / "a", epochs=1, lr=1e-9)
    embeddings = vlm.lm.get_input_embeddings()(torch.tensor([vlm.tokenizer.encode(f" {name}")[0] for name in colors]))
    tokens = vlm.visual_tokens([item.image for item in items])
    nearest = torch.cosine_similarity(tokens[:, :, None], embeddings, dim=-1).amax(1).argmax(1)
    assert np.mean([colors[index] == item.color for index, item in zip(nearest, items, strict=True)]) > 0.7

    expected = get_connector_weights(vlm)
    train(vlm, samples[:60], tmp_path / "b", epochs=1, lr=1e-9)
    assert torch.allclose(get_connector_weights(vlm), expected, atol=1e-6)
    caplog.set_level(logging.INFO, "vlm_encoder")
    train(create_vlm(), samples[:3], tmp_path / "c", steps=1)
    assert "too few recurring tokens" in caplog.text


def test_minutes_set_the_schedule(vlm, pairs, tmp_path, monkeypatch):
    clock = SimpleNamespace(monotonic=count(1).__next__)
    for module in ("run", "trainer", "warm_start"):
        monkeypatch.setattr(f"vlm_encoder.training.{module}.time", clock)
    summary = train(vlm, pairs, tmp_path / "run", minutes=1)
    learning_rates = [record["lr"] for record in read_metrics(tmp_path / "run")]
    assert 50 < summary.seconds <= 60
    assert learning_rates[-1] < max(learning_rates) / 50


def test_report_escapes_text_and_card_has_no_paths(vlm, images, tmp_path):
    train(vlm, [Sample.pair(images[0], "<script>alert(1)</script>")], tmp_path / "run", steps=2)
    report, card = ((tmp_path / "run" / name).read_text() for name in ("report.html", "README.md"))
    assert "&lt;script&gt;" in report and "<script>" not in report
    assert "data:image/jpeg" in report and "<polyline" in report
    assert str(tmp_path.parent) not in card and "alert" not in card


def test_corrupt_images_are_found_before_the_first_step(vlm, pairs, tmp_path, caplog):
    data = shutil.copytree(pairs.parent, tmp_path / "data") / pairs.name
    (data.parent / "9.png").write_bytes((data.parent / "9.png").read_bytes()[:200])
    encoded_counts = record_encoded_counts(vlm)
    with pytest.raises(InputError, match=r"pairs.jsonl, row 19: .*9.png: cannot be read.*2 of 32"):
        train(vlm, data, tmp_path / "run")
    assert not encoded_counts and not (tmp_path / "run").exists()
    assert train(vlm, data, tmp_path / "run", epochs=1, max_bad_share=0.1).samples == 30
    assert "row 20" in caplog.text
    assert len((tmp_path / "run" / "skipped.jsonl").read_text().splitlines()) == 2


def test_rows_with_no_label_within_max_length_are_reported(vlm, images, tmp_path, caplog):
    samples = list(map(Sample, create_mixed_conversations(images)))
    with pytest.raises(InputError, match="row 6: no answer starts within 30 tokens"):
        train(vlm, samples, tmp_path / "run", max_length=30)
    train(vlm, samples, tmp_path / "run", max_length=30, max_bad_share=0.5, steps=1)
    assert "rows are truncated to 30 tokens" in caplog.text


@pytest.mark.parametrize(
    "options",
    [{"steps": 0}, {"lr": float("nan")}, {"lora": "all"}, {"val": 1.5}, {"weights": [1, 2]}, {"num_workers": -1}],
    ids=str,
)
def test_invalid_options_are_rejected(options, vlm, pairs, tmp_path):
    with pytest.raises(InputError, match=f"{next(iter(options))} .*must"):
        train(vlm, read_samples(pairs), tmp_path / "run", **options)


def test_lm_without_template_or_packing_trains(create_vlm, pairs, tmp_path):
    vlm = create_vlm(lm=tiny.create_lm("mamba", state_size=4), tokenizer=tiny.create_tokenizer("unigram", None))
    train(vlm, pairs, tmp_path / "run", steps=8, batch_size=32, lr=1e-2)
    metrics = read_metrics(tmp_path / "run")
    assert metrics[-1]["loss"] < metrics[0]["loss"]


def test_metrics_go_to_accelerate_trackers(vlm, pairs, tmp_path):
    logged = []

    class ListTracker(GeneralTracker):
        name, requires_logging_directory, tracker = "list", False, None

        def log(self, values, step):
            logged.append((step, values["loss"]))

    train(vlm, pairs, tmp_path / "run", steps=3, log_with=[ListTracker()])
    assert logged == [(record["step"], record["loss"]) for record in read_metrics(tmp_path / "run")]


def test_library_messages_go_through_logging_only(vlm, pairs, tmp_path, caplog, capfd):
    caplog.set_level(logging.INFO, "vlm_encoder")
    capfd.readouterr()
    train(vlm, pairs, tmp_path / "run", steps=1)
    assert "feature cache:" in caplog.text
    assert capfd.readouterr() == ("", "")
