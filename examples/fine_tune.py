"""Fine-tune a pretrained encoder with transformers.Trainer. Its new head starts badly, and only that is repaired.

Needs the `examples` and `transformers` extras, and downloads the model (90 MB) on its first run.
"""

from itertools import product

from common import fresh_log_dir, print_tensorboard_command
from torch import nn
from transformers import AutoModelForSequenceClassification, AutoTokenizer, Trainer, TrainingArguments, set_seed

import initwatch

CHECKPOINT = "sentence-transformers/all-MiniLM-L6-v2"
OPINIONS = (("awful", "dull", "a waste of money", "terrible"), ("wonderful", "great", "a real pleasure", "superb"))


def reviews(tokenizer, subjects):
    return [
        {**tokenizer(f"The {subject} was {opinion}."), "label": label}
        for label, opinions in enumerate(OPINIONS)
        for subject, opinion in product(subjects, opinions)
    ]


set_seed(0)
log_dir = fresh_log_dir("fine_tune")
tokenizer = AutoTokenizer.from_pretrained(CHECKPOINT)
model = AutoModelForSequenceClassification.from_pretrained(CHECKPOINT, num_labels=len(OPINIONS))
nn.init.normal_(model.classifier.weight, std=50.0)  # the fault

callback = initwatch.TransformersCallback(fix=True)
arguments = TrainingArguments(
    log_dir, num_train_epochs=3, learning_rate=1e-4, save_strategy="no", report_to="none", use_cpu=True
)
training_set = reviews(tokenizer, ["film", "book", "meal", "hotel", "concert", "trip"])
trainer = Trainer(model, arguments, train_dataset=training_set, processing_class=tokenizer, callbacks=[callback])
trainer.train()

result = trainer.predict(reviews(tokenizer, ["play", "lecture", "party"]))
test_accuracy = (result.predictions.argmax(1) == result.label_ids).mean()
print(f"\nAccuracy on new subjects: {test_accuracy:.0%}")
print_tensorboard_command(log_dir)
