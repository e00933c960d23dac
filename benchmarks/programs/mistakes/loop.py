"""Mistakes in the order and number of a loop's calls, with an optimizer or with updates written by hand."""

import torch
import torch.nn.functional as F
import transformers

from benchmarks.programs import libraries
from benchmarks.programs.datasets import digits, language, surface, topics
from benchmarks.programs.parts import adamw, descend, evaluate, momentum_sgd, perceptron, usual_loss
from benchmarks.programs.program import mistake, sound


@mistake("code", pattern="zero_grad|clear|accumulat|pile")
def handwritten_update_never_clears_gradients(trial):
    model = perceptron(6, 48, 48, 1)
    trial.watch(model)
    for x, y in surface().batches(400):
        F.mse_loss(model(x), y).backward()
        with torch.no_grad():
            for parameter in model.parameters():
                parameter -= 0.05 * parameter.grad
                if not trial.bug:
                    parameter.grad.zero_()
    return evaluate(model, surface())


@mistake("code", pattern="never (move|change|update)|not (move|change|update)|unchanged|no update")
def handwritten_update_rebinds_a_name(trial):
    model = perceptron(64, 48, 10)
    trial.watch(model)
    for images, labels in digits().batches(250):
        model.zero_grad()
        F.cross_entropy(model(images), labels).backward()
        for parameter in model.parameters():
            if trial.bug:
                parameter = parameter.data - 0.1 * parameter.grad.data
            else:
                parameter.data = parameter.data - 0.1 * parameter.grad.data
    return evaluate(model, digits())


@mistake("code", pattern=r"step\(\)|zero_grad|cleared|discard|thrown")
def step_indented_outside_the_batch_loop(trial):
    data, model = topics(), libraries.bert()
    optimizer = adamw(model)
    trial.watch(model, optimizer)
    for _ in range(2):
        for words, labels in data.batches(60):
            optimizer.zero_grad()
            model(words, labels=labels).loss.backward()
            if not trial.bug:
                optimizer.step()
        if trial.bug:
            optimizer.step()
    return evaluate(model, data)


@mistake("code", pattern="before|order|zero_grad|cleared")
def step_called_before_backward(trial):
    data, model = digits(1, 8, 8), libraries.vit()
    optimizer = adamw(model)
    trial.watch(model, optimizer)
    for images, labels in data.batches(120):
        loss = model(images, labels=labels).loss
        model.zero_grad()  # source
        if trial.bug:
            optimizer.step()  # source
        loss.backward()  # source
        if not trial.bug:
            optimizer.step()
    return evaluate(model, data)


@mistake("code", "learning-rate", pattern=r"schedul|rate (is|of|stays at|has been) (0|zero)\b")
def warm_up_schedule_never_stepped(trial):
    data, model = language(), libraries.gpt2()
    optimizer = adamw(model, 5e-3)
    schedule = transformers.get_cosine_schedule_with_warmup(optimizer, 10, 120)
    trial.watch(model, optimizer)
    for words, _ in data.batches(120, 16):
        descend(optimizer, model(words, labels=words).loss)
        if not trial.bug:
            schedule.step()
    return evaluate(model, data)


@mistake("code", "learning-rate", pattern="schedul|decay|fell|fallen")
def schedule_length_given_in_epochs(trial):
    data, model, epochs, batches = digits(1, 8, 8), libraries.vit(), 5, 30
    optimizer = adamw(model)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, 0, epochs if trial.bug else epochs * batches)
    trial.watch(model, optimizer)
    for images, labels in data.batches(epochs * batches):
        descend(optimizer, model(images, labels=labels).loss)
        schedule.step()
    return evaluate(model, data)


@mistake("code", pattern="scaler|unscal|scaled")
def scaled_loss_with_a_plain_step(trial):
    model = perceptron(64, 48, 48, 10)
    optimizer, scaler = momentum_sgd(model, 0.02), torch.amp.GradScaler("cpu")
    trial.watch(model, optimizer)
    for images, labels in digits().batches(250):
        optimizer.zero_grad()
        scaler.scale(F.cross_entropy(model(images), labels)).backward()  # source
        if trial.bug:
            optimizer.step()  # source
        else:
            scaler.step(optimizer)
            scaler.update()
    return evaluate(model, digits())


@sound
def long_accumulation_under_a_warm_up_from_zero(trial):
    data, model, passes = language(), libraries.llama(), 12
    optimizer = adamw(model, 2e-2)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, 4, 24)
    trial.watch(model, optimizer)
    for index, (words, _) in enumerate(data.batches(24 * passes, 4), 1):
        (model(words, labels=words).loss / passes).backward()
        if index % passes == 0:
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            schedule.step()
            model.zero_grad()
    return evaluate(model, data)


@sound
def loss_scaled_and_unscaled_by_hand(trial):
    data, model = topics(), libraries.bert()
    optimizer = adamw(model)
    trial.watch(model, optimizer)
    for words, labels in data.batches(100):
        (1024 * model(words, labels=labels).loss).backward()
        for parameter in model.parameters():
            parameter.grad /= 1024
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
    return evaluate(model, data)


@sound
def handwritten_momentum_kept_in_the_gradients(trial):
    model = perceptron(64, 48, 10)
    trial.watch(model)
    for images, labels in digits().batches(250):
        F.cross_entropy(model(images), labels).backward()
        for parameter in model.parameters():
            parameter.data.add_(parameter.grad, alpha=-0.02)
            parameter.grad.mul_(0.9)
    return evaluate(model, digits())


@sound
def sharpness_aware_steps_take_two_passes(trial):
    model = perceptron(64, 48, 10)
    optimizer, loss = momentum_sgd(model, 0.03), usual_loss(model)
    trial.watch(model, optimizer)
    for batch in digits().batches(200):
        loss(*batch).backward()
        norm = torch.nn.utils.get_total_norm([parameter.grad for parameter in model.parameters()])
        climbs = {parameter: 0.05 * parameter.grad / norm for parameter in model.parameters()}
        for parameter, climb in climbs.items():
            parameter.data += climb
        optimizer.zero_grad()
        loss(*batch).backward()
        for parameter, climb in climbs.items():
            parameter.data -= climb
        optimizer.step()
        optimizer.zero_grad()
    return evaluate(model, digits())
