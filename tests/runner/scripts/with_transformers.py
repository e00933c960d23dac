import sys

import torch
import transformers
from common import print_bits, spoilt

sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
model = spoilt(transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=20, **sizes)), "--broken" in sys.argv)
sentences = [{"input_ids": words, "labels": words} for words in (torch.arange(8) + torch.randint(12, (64, 1)))]
quiet = {"report_to": "none", "save_strategy": "no", "disable_tqdm": True}
arguments = transformers.TrainingArguments(
    "out", max_steps=9, learning_rate=3e-3, gradient_accumulation_steps=2, use_cpu=True, **quiet
)
trainer = transformers.Trainer(model, arguments, train_dataset=sentences)
trainer.remove_callback(transformers.PrinterCallback)  # it prints how long the run took
trainer.train()
print_bits(model)
