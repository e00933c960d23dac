"""Mistakes that keep a gradient from a weight, or a weight from the optimizer."""

import torch
import torch.nn.functional as F
import transformers
from torch import nn

from benchmarks.programs import libraries
from benchmarks.programs.datasets import TOPICS, WORDS, Data, digits, language, surface, topics
from benchmarks.programs.libraries import WIDTH
from benchmarks.programs.parts import adamw, evaluate, perceptron, train
from benchmarks.programs.program import mistake, sound

CUT = "no gradient|graph|detach|cut|no_grad"


@mistake("code", pattern=CUT + r"|\.item")
def second_loss_added_as_a_number(trial):
    class TwoTasks(nn.Module):
        def __init__(self):
            super().__init__()
            self.bert = transformers.BertModel(libraries.bert_config(), add_pooling_layer=False)
            self.topic, self.next_word = nn.Linear(WIDTH, TOPICS), nn.Linear(WIDTH, WORDS)

        def forward(self, words):
            states = self.bert(words).last_hidden_state
            return self.topic(states[:, 0]), self.next_word(states)

    data, model = language(), TwoTasks()

    def loss(words, following):
        topic, next_word = model(words)
        second = F.cross_entropy(next_word.transpose(1, 2), following)
        return F.cross_entropy(topic, words[:, 0] % TOPICS) + (second.item() if trial.bug else second)  # source

    train(trial, model, data.batches(120, 16), loss)
    model.eval()
    return data.error(lambda words: model(words)[1])


@mistake("code", pattern=CUT + "|numpy")
def features_pass_through_numpy(trial):
    class Regressor(nn.Module):
        def __init__(self):
            super().__init__()
            self.features, self.head = perceptron(6, 48, 16), nn.Linear(16, 1)

        def forward(self, x):
            features = self.features(x)
            if trial.bug:
                return self.head(torch.from_numpy(features.detach().numpy().clip(min=0)))  # source
            return self.head(features.clamp(min=0))

    model = Regressor()
    train(trial, model, surface().batches(300), optimizer=adamw(model, 1e-2))
    return evaluate(model, surface())


@mistake("code", pattern="argmax|" + CUT)
def argmax_before_the_loss(trial):
    data, model = topics(), libraries.bert()

    def loss(words, labels):
        output = model(words).logits
        if trial.bug:
            output = F.one_hot(output.argmax(-1), TOPICS).float().requires_grad_()  # source
        return F.cross_entropy(output, labels)

    train(trial, model, data.batches(100), loss)
    return evaluate(model, data)


@mistake("code", pattern="optimizer")
def optimizer_made_before_the_adapters(trial):
    data, base = language(), libraries.llama()
    early = adamw(base, 1e-2)
    model = libraries.with_lora(base, "up_proj", "down_proj", "lm_head")
    train(trial, model, data.batches(100, 16), optimizer=early if trial.bug else adamw(model, 1e-2))
    return evaluate(model, data)


@mistake("code", pattern="creat|anew|new |regist|optimizer")
def embedding_made_in_every_call(trial):
    class Classifier(nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding = None if trial.bug else nn.Embedding(WORDS, WIDTH)
            self.encoder, self.head = libraries.encoder(), nn.Linear(WIDTH, TOPICS)

        def forward(self, words):
            embedding = self.embedding or nn.Embedding(WORDS, WIDTH)  # source
            return self.head(self.encoder(embedding(words)).mean(1))  # source

    model = Classifier()
    train(trial, model, topics().batches(150))
    return evaluate(model, topics())


@mistake("code", "architecture", pattern="activation|linear")
def result_of_the_activation_thrown_away(trial):
    class Regressor(nn.Module):
        def __init__(self):
            super().__init__()
            self.hidden, self.head = nn.ModuleList([nn.Linear(6, 48), nn.Linear(48, 48)]), nn.Linear(48, 1)

        def forward(self, x):
            for layer in self.hidden:
                x = layer(x)
                F.relu(x, inplace=not trial.bug)
            return self.head(x)

    model = Regressor()
    train(trial, model, surface().batches(300))
    return evaluate(model, surface())


@sound
def low_rank_adapters_on_a_frozen_model(trial):
    data = topics()
    model = libraries.with_lora(libraries.bert(initializer_range=0.1), "query", "value", task_type="SEQ_CLS")
    train(trial, model, data.batches(120), optimizer=adamw(model, 1e-2))
    return evaluate(model, data)


@sound
def probe_on_a_backbone_run_without_gradients(trial):
    class Probe(nn.Module):
        def __init__(self):
            super().__init__()
            self.backbone, self.head = libraries.vit().vit.requires_grad_(False), nn.Linear(5 * WIDTH, 10)

        def forward(self, images):
            with torch.no_grad():
                features = self.backbone(images).last_hidden_state
            return self.head(features.flatten(1))

    data, model = digits(1, 8, 8), Probe()
    train(trial, model, data.batches(200), optimizer=adamw(model.head, 1e-2))
    return evaluate(model, data)


@sound
def experts_chosen_by_top_k(trial):
    model = libraries.mixtral()
    train(trial, model, language().batches(100, 16), lambda words, _: model(words, labels=words).loss)
    return evaluate(model, language())


@sound
def codebook_chosen_by_argmin(trial):
    class Quantiser(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder, self.decoder = perceptron(64, 32, 8), perceptron(8, 32, 64)
            self.codes = nn.Parameter(0.3 * torch.randn(32, 2))

        def forward(self, x):
            latent = self.encoder(x).view(-1, 2)
            chosen = self.codes[torch.cdist(latent, self.codes).argmin(1)]
            pull = F.mse_loss(chosen, latent.detach()) + 0.25 * F.mse_loss(latent, chosen.detach())
            return self.decoder((latent + (chosen - latent).detach()).view(-1, 8)), pull

    data, model = Data(digits().inputs, digits().inputs), Quantiser()

    def loss(images, targets):
        drawn, pull = model(images)
        return F.mse_loss(drawn, targets) + pull

    train(trial, model, data.batches(500), loss, adamw(model, 1e-2))
    return data.error(lambda images: model(images)[0])
