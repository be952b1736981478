"""Fine-tuning with transformers' Trainer, which chooses the device."""

import os
import sys
from pathlib import Path

import torch
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments, set_seed

set_seed(0)
sizes = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
model = BertForSequenceClassification(BertConfig(**sizes, hidden_dropout_prob=0, attention_probs_dropout_prob=0))
rows = [{"input_ids": ids, "labels": ids[0] % 2} for ids in torch.randint(50, (8, 6))]
arguments = TrainingArguments(
    Path(sys.argv[1]).with_suffix(""),
    per_device_train_batch_size=8 // int(os.environ.get("WORLD_SIZE", 1)),
    num_train_epochs=3,
    optim="sgd",
    average_tokens_across_devices=False,  # or the Trainer multiplies this model's loss by the number of ranks
    learning_rate=0.5,
    dataloader_pin_memory=torch.cuda.is_available(),
    disable_tqdm=True,
    report_to=[],
)
trainer = Trainer(model, arguments, train_dataset=rows)
trainer.train()
scores = trainer.predict(rows).predictions
if trainer.is_world_process_zero():
    torch.save((model.device.type, [scores.tolist(), dict(model.state_dict())]), sys.argv[1])
