"""Small training loops, each with one mistake of the loop, the settings or the evaluation, and sound ones like them.

A program takes `watch(model, optimizer)`. `# source` marks the line that its finding must give.
"""

import copy
from functools import cache

import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import SGD, Adam, AdamW, lr_scheduler

MISTAKES, SOUND = [], []


def mistake(rule, words):
    def declare(program):
        program.rule, program.words = rule, words
        MISTAKES.append(program)
        return program

    return declare


def sound(program):
    SOUND.append(program)
    return program


@cache
def clusters():
    generator = torch.Generator().manual_seed(0)
    labels = torch.randint(4, (1024,), generator=generator)
    centres = torch.randn(4, 16, generator=generator)
    return 0.7 * (centres[labels] + torch.randn(1024, 16, generator=generator)), labels


def batches(steps, size=32):
    for _ in range(steps):
        rows = torch.randint(1024, (size,))
        yield clusters()[0][rows], clusters()[1][rows]


def net(*extra, depth=2):
    """Each of `extra` makes a module that goes before every ReLU."""
    hidden = [[nn.Linear(32 if i else 16, 32), *(make() for make in extra), nn.ReLU()] for i in range(depth)]
    return nn.Sequential(*(module for block in hidden for module in block), nn.Linear(32, 4))


def norm(**options):
    return lambda: nn.BatchNorm1d(32, **options)


def drop(p):
    return lambda: nn.Dropout(p)


class Noisy(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(self, x)


def start(watch, model=None, kind=Adam, lr=3e-3, **options):
    model = model or net()
    optimizer = kind(model.parameters(), lr=lr, **options)
    watch(model, optimizer)
    return model, optimizer


def by_hand(watch):
    watch(model := net(), None)
    return model


def fit(model, optimizer, steps, before_step=lambda: None, after_step=lambda: None, weight=1.0):
    for x, y in batches(steps):
        optimizer.zero_grad()
        (weight * F.cross_entropy(model(x), y)).backward()
        before_step()
        optimizer.step()
        after_step()


@torch.no_grad()
def descend(parameters, rate=0.1):
    for parameter in parameters:
        parameter -= rate * parameter.grad


@torch.no_grad()
def evaluate(model, change=lambda x: x):
    model.eval()
    for x in clusters()[0][:256].split(64):
        model(change(x))


def epochs(model, optimizer, count=3, steps=15, change=lambda x: x):
    for _ in range(count):
        fit(model.train(), optimizer, steps)
        evaluate(model, change)


# The order and count of the calls.


@mistake("lost-gradients", "zero_grad")
def zeroed_before_the_step(watch):
    model, optimizer = start(watch)
    for x, y in batches(3):
        F.cross_entropy(model(x), y).backward()
        model.zero_grad(set_to_none=False)
        optimizer.step()  # source


@mistake("lost-gradients", "comes before the batch's own backward")
def step_before_backward(watch):
    model, optimizer = start(watch)
    for x, y in batches(5):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y)
        optimizer.step()  # source
        loss.backward()


@mistake("lost-gradients", "last of 4 batches")
def accumulation_cleared_each_time(watch):
    model, optimizer = start(watch)
    for index, (x, y) in enumerate(batches(12)):
        optimizer.zero_grad()
        (F.cross_entropy(model(x), y) / 4).backward()
        if index % 4 == 3:
            nn.utils.clip_grad_norm_(model.parameters(), 0.05)
            optimizer.step()  # source


@mistake("no-update", r"optimizer.step\(\) is not called")
def never_steps(watch):
    model, optimizer = start(watch)
    for x, y in batches(35):
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()  # source


@mistake("no-update", r"optimizer.step\(\) is not called")
def never_steps_or_clears(watch):
    model, _ = start(watch)
    for x, y in batches(35):
        F.cross_entropy(model(x), y).backward()  # source


@mistake("no-update", r"backward\(\) is never called")
def never_goes_backward(watch):
    model, optimizer = start(watch)
    for x, y in batches(8):
        F.cross_entropy(model(x), y)
        optimizer.step()  # source


@mistake("no-update", r"no backward\(\) and no optimizer.step")
def only_goes_forward(watch):
    model, _ = start(watch)
    for x, y in batches(35):
        F.cross_entropy(model(x), y)  # source


@mistake("no-update", "no_grad")
def trained_under_no_grad(watch):
    model, optimizer = start(watch)
    for x, y in batches(5):
        with torch.no_grad():
            loss = F.cross_entropy(model(x), y)  # source
        loss.requires_grad_().backward()
        optimizer.step()


@mistake("scaled-gradients", "GradScaler")
def scaled_loss_with_a_plain_step(watch):
    (model, optimizer), scaler = start(watch, kind=SGD), torch.amp.GradScaler("cpu")
    for x, y in batches(5):
        optimizer.zero_grad()
        scaler.scale(F.cross_entropy(model(x), y)).backward()
        optimizer.step()  # source


@mistake("gradient-ascent", "maximize")
def optimizer_maximizes(watch):
    fit(*start(watch, maximize=True), 3)


@mistake("optimizer-mismatch", "created for every step")
def optimizer_made_for_every_step(watch):
    model, _ = start(watch)
    for _ in range(6):
        fit(model, Adam(model.parameters()), 1)


@mistake("optimizer-mismatch", "only frozen")
def optimizer_made_before_the_trainable_layer(watch):
    model = net().requires_grad_(False)
    optimizer = Adam(model.parameters())
    watch(model.append(nn.Linear(4, 4)), optimizer)
    fit(model, optimizer, 1)


@sound
def optimizer_made_for_each_task(watch):
    model, _ = start(watch)
    for _ in range(10):
        fit(model, Adam(model.parameters()), 2)


@sound
def long_accumulation(watch):
    model, optimizer = start(watch)
    for _ in range(2):
        for x, y in batches(70, 4):
            F.cross_entropy(model(x), y).backward()
        optimizer.step()
        optimizer.zero_grad()


@sound
def long_rollout(watch):
    model, optimizer = start(watch)
    sum(F.cross_entropy(model(x), y) for x, y in batches(70, 1)).div(70).backward()
    optimizer.step()


@sound
def attack_of_many_passes(watch):
    model, optimizer = start(watch)
    for x, y in batches(3):
        for _ in range(35):
            F.cross_entropy(model(x.requires_grad_()), y).backward()
            x = (x + 0.01 * x.grad.sign()).detach()
            optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
        optimizer.zero_grad()


@sound
def gradients_clipped_sample_by_sample(watch):
    model, optimizer = start(watch)
    for _ in range(5):
        totals = [torch.zeros_like(parameter) for parameter in model.parameters()]
        for x, y in batches(8, 1):
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            totals = [total + parameter.grad for total, parameter in zip(totals, model.parameters(), strict=True)]
        for total, parameter in zip(totals, model.parameters(), strict=True):
            parameter.grad = total / 8
        optimizer.step()


@sound
def one_batch_dropped(watch):
    model, optimizer = start(watch)
    fit(model, optimizer, 4)
    fit(model, optimizer, 1, optimizer.zero_grad)
    fit(model, optimizer, 8)


@sound
def scaler_used_in_each_right_way(watch):
    for fused, unscales in ((False, False), (True, False), (False, True)):
        (model, optimizer), scaler = start(watch, fused=fused), torch.amp.GradScaler("cpu")
        for x, y in batches(3):
            optimizer.zero_grad()
            scaler.scale(F.cross_entropy(model(x), y)).backward()
            if unscales:
                scaler.unscale_(optimizer)
            optimizer.step() if unscales else scaler.step(optimizer)
            scaler.update()


# Updates by hand.


@mistake("no-update", "weights never change")
def hand_update_only_renames(watch):
    model = by_hand(watch)
    for x, y in batches(35):
        F.cross_entropy(model(x), y).backward()  # source
        for parameter in model.parameters():
            parameter = parameter - 0.1 * parameter.grad
        model.zero_grad()


@mistake("no-update", "weights never change")
def hand_update_after_clearing(watch):
    model = by_hand(watch)
    for x, y in batches(35):
        F.cross_entropy(model(x), y).backward()  # source
        model.zero_grad(set_to_none=False)
        descend(model.parameters())


@mistake("no-update", "layers 0, 2 get a gradient")
def hand_update_of_the_head_alone(watch):
    model = by_hand(watch)
    for x, y in batches(151):
        model.zero_grad()
        F.cross_entropy(model(x), y).backward()  # source
        descend(model[-1].parameters(), 0.02)


@mistake("piled-gradients", "zero_grad")
def hand_update_never_clears(watch):
    model = by_hand(watch)
    for x, y in batches(10):
        F.cross_entropy(model(x), y).backward()  # source
        descend(model.parameters())


@mistake("gradient-ascent", "wrong sign")
def hand_update_adds(watch):
    model = by_hand(watch)
    for x, y in batches(5):
        model.zero_grad()
        F.cross_entropy(model(x), y).backward()
        descend(model.parameters(), -0.1)


@mistake("learning-rate-low", "rate of 1e-5")
def hand_update_too_small(watch):
    model = by_hand(watch)
    for x, y in batches(160):
        model.zero_grad()
        F.cross_entropy(model(x), y).backward()
        descend(model.parameters(), 1e-5)


@sound
def hand_update_with_accumulation(watch):
    model = by_hand(watch)
    for index, (x, y) in enumerate(batches(160, 8)):
        (F.cross_entropy(model(x), y) / 4).backward()
        if index % 4 == 3:
            for parameter in model.parameters():
                parameter.data -= 0.3 * parameter.grad
                parameter.grad.data.zero_()


@sound
def hand_update_climbs_a_score(watch):
    model = by_hand(watch)
    for x, y in batches(40):
        model.zero_grad()
        (model(x).tanh() * (F.one_hot(y, 4) - 0.25)).mean().backward()
        descend(model.parameters(), -0.3)


@sound
def only_the_input_is_optimised(watch):
    model, (x, y) = by_hand(watch), next(batches(1))
    x.requires_grad_()
    for _ in range(60):
        model.zero_grad()
        F.cross_entropy(model(x), y).backward()
        descend([x], 10)


@sound
def trained_by_random_search(watch):
    model, (x, y) = by_hand(watch), next(batches(1))
    for _ in range(40):
        before, change = F.cross_entropy(model(x), y), 0.1 * torch.randn(4, 32)
        model[-1].weight.data += change
        model[-1].weight.data -= change * (F.cross_entropy(model(x), y) > before)


@sound
def saliency_after_training(watch):
    watch(model := net(drop(0.3)), None)
    epochs(model, Adam(model.parameters()), 1, 20)
    for x, _ in batches(90):
        model(x.requires_grad_())[:, 0].sum().backward()
        model.zero_grad()


# Schedules.


@mistake("schedule", "run out")
def hand_decay_at_every_batch(watch):
    model = by_hand(watch)
    for index, (x, y) in enumerate(batches(60)):
        model.zero_grad()
        F.cross_entropy(model(x), y).backward()
        descend(model.parameters(), 0.1 * 0.5**index)


@mistake("schedule", "run out")
def decay_stepped_every_batch(watch):
    model, optimizer = start(watch, lr=1e-3)
    scheduler = lr_scheduler.ExponentialLR(optimizer, 0.7)
    fit(model, optimizer, 60, after_step=lambda: scheduler.step())  # source


@mistake("schedule", r"scheduler.step\(\) is not called")
def warm_up_never_stepped(watch):
    model, optimizer = start(watch)
    lr_scheduler.LambdaLR(optimizer, lambda step: min(step / 50, 1))  # source
    fit(model, optimizer, 40)


@mistake("schedule", "once an epoch")
def warm_up_stepped_once_an_epoch(watch):
    model, optimizer = start(watch)
    scheduler = lr_scheduler.LinearLR(optimizer, 1e-4, total_iters=500)
    for _ in range(4):
        fit(model, optimizer, 40)
        scheduler.step()  # source


@mistake("schedule", "far longer than the run")
def warm_up_outlasts_the_run(watch):
    model, optimizer = start(watch)
    fit(model, optimizer, 160, after_step=lr_scheduler.LinearLR(optimizer, 1e-4, total_iters=10_000).step)


@sound
def warm_up_by_epochs(watch):
    model, optimizer = start(watch)
    scheduler = lr_scheduler.LinearLR(optimizer, 1e-4, total_iters=2)
    for _ in range(3):
        fit(model, optimizer, 60)
        scheduler.step()


@sound
def schedule_ends_at_zero(watch):
    model, optimizer = start(watch, lr=1e-3)
    fit(model, optimizer, 110, after_step=lr_scheduler.LinearLR(optimizer, 1, 0, total_iters=60).step)


@sound
def real_rate_in_the_schedules_factor(watch):
    model, optimizer = start(watch, net(drop(0.6), depth=3), lr=1.0)
    scheduler = lr_scheduler.LambdaLR(optimizer, lambda step: 1e-5 * (step + 1))
    fit(model, optimizer, 160, after_step=scheduler.step)


@sound
def second_phase_at_a_hundredth(watch):
    model, optimizer = start(watch)
    fit(model, optimizer, 15)
    fit(model, Adam(model.parameters(), 3e-5), 90)


# Eval mode in training.


@mistake("eval-mode", "normalises nothing")
def deep_network_never_put_in_training_mode(watch):
    fit(*start(watch, net(norm(), depth=14).eval(), SGD, 0.05), 3)


@mistake("eval-mode", "before step 10")
def eval_mode_left_on_after_validation(watch):
    model, optimizer = start(watch, net(drop(0.3)))
    for _ in range(2):
        fit(model, optimizer, 10)
        evaluate(model)


@sound
def batch_norm_frozen_half_way(watch):
    model, optimizer = start(watch, net(norm()))
    epochs(model, optimizer, 1)
    model.train()
    for module in model[1::3]:
        module.eval()
    fit(model, optimizer, 20)


@sound
def eval_mode_changes_nothing(watch):
    model, optimizer = start(watch, net(drop(0.0)))
    for _ in range(2):
        fit(model, optimizer, 10)
        evaluate(model)


# Settings.


@mistake("clipping", "too tight")
def clipped_to_nothing(watch):
    model, optimizer = start(watch, kind=SGD, lr=0.05)
    fit(model, optimizer, 40, lambda: nn.utils.clip_grad_norm_(model.parameters(), 1e-4))  # source


@mistake("clipping", "too tight")
def values_clipped_to_little(watch):
    model, optimizer = start(watch, kind=SGD, lr=0.05)
    fit(model, optimizer, 151, lambda: nn.utils.clip_grad_value_(model.parameters(), 2e-4))  # source


@mistake("clipping", "before unscale_")
def clipped_before_unscaling(watch):
    (model, optimizer), scaler = start(watch, kind=SGD, lr=0.05), torch.amp.GradScaler("cpu")
    for x, y in batches(40):
        optimizer.zero_grad()
        scaler.scale(F.cross_entropy(model(x), y)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)  # source
        scaler.step(optimizer)
        scaler.update()


@mistake("learning-rate-low", "too low")
def low_rate_beside_ordinary_clipping(watch):
    model, optimizer = start(watch, kind=SGD, lr=1e-7)
    fit(model, optimizer, 40, lambda: nn.utils.clip_grad_norm_(model.parameters(), 1.0), weight=100)


@mistake("learning-rate-low", "times below what suits")
def rate_of_a_hundredth(watch):
    fit(*start(watch, lr=2e-5), 151)


@mistake("epsilon", "too large")
def epsilon_with_the_wrong_sign(watch):
    fit(*start(watch, eps=1e8), 2)


@mistake("epsilon", "too large")
def epsilon_of_a_tenth(watch):
    fit(*start(watch, lr=1e-3, eps=0.1), 151)


@mistake("epsilon", "below the optimizer's epsilon")
def loss_too_small_for_epsilon(watch):
    fit(*start(watch), 40, weight=1e-10)


@mistake("epsilon", "have sunk")
def gradients_sink_to_epsilon(watch):
    model, optimizer = start(watch, lr=3e-4)
    fit(model, optimizer, 20)
    for module in model[:-1:2]:
        module.weight.register_hook(lambda gradient: gradient * 1e-8)
    fit(model, optimizer, 20)


@mistake("weight-decay", "too strong")
def decay_of_one(watch):
    fit(*start(watch, weight_decay=1.0), 2)


@mistake("weight-decay", "too strong")
def decoupled_decay_of_thirty(watch):
    fit(*start(watch, net(depth=4), AdamW, weight_decay=30.0), 151)


@mistake("weight-decay", "has shrunk")
def decay_outweighs_a_deep_networks_gradient(watch):
    fit(*start(watch, net(depth=5), weight_decay=0.05), 151)


@mistake("dropout", "share to keep")
def functional_dropout_of_nine_tenths(watch):
    fit(*start(watch, net(lambda: Noisy(lambda m, x: F.dropout(x, 0.9, m.training)), depth=3)), 151)  # source


@mistake("dropout", "100%")
def dropout_of_one(watch):
    fit(*start(watch, net(drop(1.0))), 2)


@mistake("momentum", "too high")
def momentum_of_one(watch):
    fit(*start(watch, kind=SGD, lr=0.01, momentum=1.0), 2)


@sound
def adam_undoes_tight_clipping(watch):
    model, optimizer = start(watch, kind=AdamW, weight_decay=0.3)
    fit(model, optimizer, 151, lambda: nn.utils.clip_grad_norm_(model.parameters(), 1e-3))


@sound
def high_rate_makes_up_for_epsilon(watch):
    fit(*start(watch, lr=0.3, eps=1.0), 151)


@sound
def decay_that_is_decoupled_or_on_a_few_weights(watch):
    class Decoupled(torch.optim.Optimizer):
        def __init__(self, parameters, **defaults):
            super().__init__(parameters, defaults)

        def step(self):
            for parameter in self.param_groups[0]["params"]:
                parameter.data.mul_(0.999).sub_(1e-3 * parameter.grad.sign())

    fit(*start(watch, kind=Decoupled, lr=1e-3, weight_decay=1.0), 3)
    *others, bias = (model := net()).parameters()
    watch(model, optimizer := Adam([{"params": others}, {"params": [bias], "weight_decay": 1.0}]))
    fit(model, optimizer, 3)


# Evaluation.


@mistake("evaluation-dropout", "does not follow self.training")
def dropout_made_in_forward(watch):
    epochs(*start(watch, net(lambda: Noisy(lambda _, x: nn.Dropout(0.3)(x)))), 1)  # source


@mistake("evaluation-dropout", "does not follow self.training")
def attention_dropout_stays_on(watch):
    def attend(_, x):
        return x + F.scaled_dot_product_attention(*[x.view(-1, 4, 8)] * 3, dropout_p=0.2).flatten(1)  # source

    epochs(*start(watch, net(lambda: Noisy(attend))), 1)


@mistake("evaluation-dropout", r"model.eval\(\) has not been called")
def evaluated_in_training_mode(watch):
    model, optimizer = start(watch, net(drop(0.5)))
    fit(model, optimizer, 20)
    with torch.no_grad():
        model(clusters()[0])  # source


@mistake("evaluation-inputs", "unlike those of training")
def evaluated_on_another_scale(watch):
    epochs(*start(watch, net(norm())), 2, 110, lambda x: x / 4 + 0.5)


@mistake("running-statistics", "near their start")
def statistics_never_catch_up(watch):
    epochs(*start(watch, net(norm(momentum=1e-4))), 1, 110)


@mistake("running-statistics", "do not fit")
def statistics_spoilt_by_other_data(watch):
    model, optimizer = start(watch, net(norm()))
    fit(model, optimizer, 110)
    with torch.no_grad():
        model(clusters()[0] * 30)
    evaluate(model)


@sound
def monte_carlo_dropout(watch):
    for make in (drop(0.5), lambda: Noisy(lambda _, x: F.dropout(x, 0.5))):
        model, optimizer = start(watch, net(make))
        fit(model, optimizer, 20)
        with torch.no_grad():
            [model.train(isinstance(model[1], nn.Dropout))(clusters()[0]) for _ in range(5)]


@sound
def dropout_switched_back_on(watch):
    model, optimizer = start(watch, net(drop(0.5)))
    fit(model, optimizer, 20)
    model.eval()[1].train()
    with torch.no_grad():
        model(clusters()[0])


@sound
def sampling_in_evaluation(watch):
    noisy = Noisy(lambda m, x: F.dropout(x, 0.2, m.training) + 0.1 * torch.randn_like(x))
    epochs(*start(watch, net(lambda: copy.deepcopy(noisy))))


@sound
def statistics_fitted_again(watch):
    model, optimizer = start(watch, net(norm(), drop(0.5)))
    fit(model, optimizer, 20)
    torch.optim.swa_utils.update_bn(batches(4), model)


@sound
def noisy_training_and_sorted_evaluation(watch):
    (model, optimizer), (inputs, labels) = start(watch, net(norm(), depth=4)), clusters()
    for x, y in batches(120):
        optimizer.zero_grad()
        F.cross_entropy(model(x + torch.randn_like(x)), y).backward()
        optimizer.step()
    with torch.no_grad():
        model.eval()(inputs[labels == 0])


@sound
def monte_carlo_dropout_in_one_batch(watch):
    model, optimizer = start(watch, net(lambda: Noisy(lambda _, x: F.dropout(x, 0.5))))
    epochs(model, optimizer, 1, change=lambda x: x.repeat(8, 1))


@sound
def pseudo_labels_after_a_warm_up(watch):
    model, optimizer = start(watch, net(drop(0.5)))
    fit(model, optimizer, 32)
    for x, _ in batches(20):
        with torch.no_grad():
            model(x)
        fit(model, optimizer, 1)


@sound
def training_inputs_are_mostly_masked(watch):
    model, optimizer = start(watch)
    for x, y in batches(20):
        optimizer.zero_grad()
        F.cross_entropy(model(x * (torch.rand_like(x) < 0.12)), y).backward()
        optimizer.step()
    evaluate(model)


@sound
def sampler_comes_down_from_large_noise(watch):
    model, optimizer = start(watch)
    fit(model, optimizer, 20)
    with torch.no_grad():
        for level in torch.logspace(2, 0, 40):
            model.eval()(level * torch.randn(32, 16))
