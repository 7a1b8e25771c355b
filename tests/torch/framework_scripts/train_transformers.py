"""The Transformers Trainer on a small random Llama: 12 optimizer steps, a checkpoint every 4."""

import json
import sys
from pathlib import Path

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments, set_seed
from transformers.trainer_utils import get_last_checkpoint

output_directory = Path(sys.argv[1])


def create_dataset(sample_count):
    """Samples have different numbers of labels, so the loss depends on a gathered count."""
    generator = torch.Generator().manual_seed(sample_count)
    tokens = torch.randint(50, (sample_count, 12), generator=generator)
    return [{"input_ids": row, "labels": row.masked_fill(row < 10, -100)} for row in tokens]


set_seed(0)
configuration = LlamaConfig(
    vocab_size=50, hidden_size=16, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2
)
trainer = Trainer(
    LlamaForCausalLM(configuration),
    TrainingArguments(
        output_directory,
        use_cpu=True,
        ddp_backend="gloo",
        max_steps=12,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        learning_rate=0.01,
        logging_steps=1,
        save_steps=4,
        disable_tqdm=True,
    ),
    train_dataset=create_dataset(80),
    eval_dataset=create_dataset(100),
    compute_metrics=lambda prediction: {"count": len(prediction.label_ids)},
)
trainer.train(resume_from_checkpoint=get_last_checkpoint(output_directory))
metrics = trainer.evaluate()
trainer.save_model()
if trainer.is_world_process_zero():
    history = [entry for entry in trainer.state.log_history if "loss" in entry]
    results = {
        "train_losses": [entry["loss"] for entry in history],
        "gradient_norms": [entry["grad_norm"] for entry in history],
        "test_loss": metrics["eval_loss"],
        "test_count": metrics["eval_count"],
    }
    (output_directory / "results.json").write_text(json.dumps(results))
