"""Mistakes in the loss, or in what the model hands to it."""

import torch
import torch.nn.functional as F
import transformers
from torch import nn

from benchmarks.programs import libraries
from benchmarks.programs.datasets import TOPICS, Data, digits, language, odd_digits, surface, topics
from benchmarks.programs.parts import adamw, evaluate, momentum_sgd, perceptron, train
from benchmarks.programs.program import mistake, sound


@mistake("code", pattern="softmax")
def probabilities_into_a_handwritten_cross_entropy(trial):
    data, model = digits(1, 8, 8), libraries.vit()

    def loss(images, labels):
        output = model(images).logits
        if trial.bug:
            output = F.softmax(output, dim=-1)  # source
        return (output.logsumexp(-1) - output.gather(1, labels[:, None])[:, 0]).mean()  # source

    train(trial, model, data.batches(150), loss, momentum_sgd(model, 0.003))
    return evaluate(model, data)


@mistake("code", pattern="log.?prob|log.softmax")
def kl_divergence_given_probabilities(trial):
    data, model = language(), libraries.llama()
    divergence = nn.KLDivLoss(reduction="batchmean")

    def loss(words, following):
        logits = model(words).logits.flatten(0, 1)
        smoothed = 0.9 * F.one_hot(following.flatten(), logits.shape[1]) + 0.1 / logits.shape[1]
        guess = logits.softmax(-1) if trial.bug else logits.log_softmax(-1)  # source
        return divergence(guess, smoothed)  # source

    train(trial, model, data.batches(120, 16), loss, momentum_sgd(model, 0.003))
    return evaluate(model, data)


@mistake("code", pattern=r"sign|minus|negat|maximi[sz]")
def log_likelihood_without_its_minus(trial):
    data, model = digits(), perceptron(64, 48, 10)

    def loss(images, labels):
        likelihood = torch.distributions.Categorical(logits=model(images)).log_prob(labels).mean()  # source
        return likelihood if trial.bug else -likelihood  # source

    train(trial, model, data.batches(250), loss)
    return evaluate(model, data)


@mistake("code", "architecture", "data", pattern="tanh|range|reach")
def tanh_output_for_wider_targets(trial):
    data = Data(surface().inputs, 3 * surface().targets)

    class Regressor(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = perceptron(6, 48, 48, 1)

        def forward(self, x):
            y = self.layers(x)
            return torch.tanh(y) if trial.bug else y  # source

    model = Regressor()
    train(trial, model, data.batches(300), lambda x, y: F.smooth_l1_loss(model(x), y))  # source
    return evaluate(model, data)


@mistake("code", "architecture", pattern="norm")
def layer_norm_over_a_single_output(trial):
    model = perceptron(6, 48, 48, 1)
    if trial.bug:
        model.append(nn.LayerNorm(1))
    train(trial, model, surface().batches(300))
    return evaluate(model, surface())


@mistake("code", "data", pattern="ignor|-100")
def every_label_masked_out(trial):
    data, model = language(), libraries.gpt2()

    def loss(words, _):
        padding = words == libraries.SPARE_WORD
        labels = words.masked_fill(~padding if trial.bug else padding, -100)
        return model(words, labels=labels).loss  # source

    train(trial, model, data.batches(120, 16), loss)
    return evaluate(model, data)


@mistake("code", pattern="term|penalt|regulari")
def penalty_without_its_coefficient(trial):
    data, model = digits(), perceptron(64, 48, 48, 10)

    def loss(images, labels):
        penalty = sum(parameter.abs().sum() for parameter in model.parameters())  # source
        return F.cross_entropy(model(images), labels) + (1.0 if trial.bug else 1e-5) * penalty  # source

    train(trial, model, data.batches(250), loss)
    return evaluate(model, data)


@mistake("data", "code", pattern="target|label")
def plus_and_minus_one_as_binary_targets(trial):
    data, model = odd_digits(), perceptron(64, 32, 32, 1)
    criterion = nn.BCEWithLogitsLoss()

    def loss(images, labels):
        targets = 2.0 * labels - 1 if trial.bug else labels.float()
        return criterion(model(images).squeeze(1), targets)  # source

    train(trial, model, data.batches(300), loss)
    return data.error(lambda images: F.pad(model(images), (1, 0)))


@sound
def distillation_at_a_temperature(trial):
    data, student = digits(1, 8, 8), libraries.vit()
    images, labels = data.training
    class_means = torch.stack([images[labels == digit].mean(0).flatten() for digit in range(10)])

    def loss(images, _):
        teacher = -torch.cdist(images.flatten(1), class_means).square() / 2
        softened = F.log_softmax(student(images).logits / 4, -1)
        return 16 * F.kl_div(softened, F.softmax(teacher / 4, -1), reduction="batchmean")

    train(trial, student, data.batches(150), loss)
    return evaluate(student, data)


@sound
def masked_language_model_ignores_most_labels(trial):
    data, model = topics(), transformers.BertForMaskedLM(libraries.bert_config(initializer_range=0.1))

    def loss(words, _):
        hidden = torch.rand(words.shape) < 0.15
        return model(words.masked_fill(hidden, libraries.SPARE_WORD), labels=words.masked_fill(~hidden, -100)).loss

    def topic_of_a_hidden_word(words):
        logits = model(words.index_fill(1, torch.tensor([0]), libraries.SPARE_WORD)).logits
        return logits[:, 0, :-1].unflatten(1, (-1, TOPICS)).logsumexp(1)

    train(trial, model, data.batches(200), loss, adamw(model, 5e-3))
    model.eval()
    return data.error(topic_of_a_hidden_word)


@sound
def log_likelihood_maximised_by_the_optimizer(trial):
    data, model = digits(), perceptron(64, 48, 10)

    def likelihood(images, labels):
        return model(images).log_softmax(1).gather(1, labels[:, None]).mean()

    train(trial, model, data.batches(250), likelihood, adamw(model, maximize=True))
    return evaluate(model, data)


@sound
def softmax_mixes_the_logits_of_experts(trial):
    class Mixture(nn.Module):
        def __init__(self):
            super().__init__()
            self.gate, self.experts = nn.Linear(64, 3), perceptron(64, 48, 30)

        def forward(self, x):
            return (self.gate(x).softmax(-1)[:, :, None] * self.experts(x).view(-1, 3, 10)).sum(1)

    model = Mixture()
    train(trial, model, digits().batches(250))
    return evaluate(model, digits())
