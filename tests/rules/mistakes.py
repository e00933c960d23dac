"""Programs with one everyday mistake each, in many spellings, and sound programs that look like them.

Each takes `bug` and returns a model and a function that gives its loss. `# here` marks where a finding may point.
"""

# ruff: noqa: E731

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

FAULTY, SOUND = {}, {}
_draw = torch.Generator().manual_seed(0)
X, SEQUENCES = torch.randn(32, 12, generator=_draw), torch.randn(32, 6, 12, generator=_draw)
TOKENS = torch.randint(20, (8, 11), generator=_draw)
CLASSES, REAL = X[:, :5].argmax(1), X[:, :1] * X[:, 1:2]
BINARY, ONE_HOT = (X[:, :1] > 0).float(), F.one_hot(CLASSES, 5).float()


def faulty(rule, words):
    return lambda program: FAULTY.setdefault(program.__name__, (program, rule, words))[0]


def sound(program):
    return SOUND.setdefault(program.__name__, program)


class Net(nn.Module):
    def __init__(self, forward, **parts):
        super().__init__()
        self.function = forward
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def mlp(outputs, *last, inputs=12):
    return nn.Sequential(nn.Linear(inputs, 24), nn.ReLU(), nn.Linear(24, outputs), *last)


def on_output(outputs, loss, *last):
    model = mlp(outputs, *last)
    return model, lambda: loss(model(X))  # here


def classifier(forward, inputs=X, **parts):
    model = Net(forward, **parts)
    return model, lambda: F.cross_entropy(model(inputs), CLASSES)


def language_model(mix, shift=1, **parts):
    model = Net(lambda m, x: m.head(mix(m, m.embed(x))), embed=nn.Embedding(20, 16), head=nn.Linear(16, 20), **parts)
    targets = TOKENS[:, shift : 10 + shift]
    return model, lambda: F.cross_entropy(model(TOKENS[:, :-1]).flatten(0, 1), targets.flatten())  # here


# The kind of value that the loss is given.


@faulty("loss-input", "softmax is applied before cross_entropy, which applies it again")
def softmax_module_before_cross_entropy(bug):
    return on_output(5, lambda out: nn.CrossEntropyLoss()(out, CLASSES), *[nn.Softmax(1)] * bug)


@faulty("loss-input", "softmax is applied before log_softmax")
def softmax_by_hand_before_cross_entropy_by_hand(bug):
    def loss(out):
        scores = out.exp()
        out = scores / scores.sum(1, keepdim=True) if bug else out  # here
        return -(ONE_HOT * out.log_softmax(1)).sum(1).mean()

    return on_output(5, loss)


@faulty("loss-input", "sigmoid is applied before binary_cross_entropy_with_logits")
def sigmoid_by_hand_before_a_loss_on_logits(bug):
    squash = lambda out: 1 / (1 + torch.exp(-out)) if bug else out  # here
    return on_output(1, lambda out: F.binary_cross_entropy_with_logits(squash(out).squeeze(1), BINARY[:, 0]))


@faulty("loss-input", "softmax is applied before")
def averaged_probabilities_before_cross_entropy(bug):
    def forward(m, x):
        outputs = [member(x) for member in m.members]
        return torch.stack([out.softmax(-1) if bug else out for out in outputs]).mean(0)  # here

    return classifier(forward, members=nn.ModuleList([mlp(5), mlp(5)]))


@faulty("loss-input", "softmax is applied before logsumexp")
def probabilities_as_the_logits_of_a_distribution(bug):
    def loss(out):
        policy = torch.distributions.Categorical(logits=out.softmax(1) if bug else out)  # here
        return -(policy.log_prob(CLASSES) * REAL[:, 0]).mean()

    return on_output(5, loss)


@faulty("loss-input", "needs log-probabilities, and is given probabilities")
def probabilities_into_kl_div(bug):
    student = lambda out: (out / 2).softmax(1) if bug else (out / 2).log_softmax(1)
    return on_output(5, lambda out: F.kl_div(student(out), X[:, :5].softmax(1), reduction="batchmean"))  # here


@faulty("loss-input", "needs log-probabilities, and is given logits")
def logits_into_nll_loss(bug):
    return on_output(5, lambda out: nn.NLLLoss()(out, CLASSES), *[nn.LogSoftmax(1)] * (not bug))  # here


@faulty("loss-input", "swapped")
def target_first(bug):
    loss = nn.BCEWithLogitsLoss()
    return on_output(1, lambda out: loss(BINARY, out) if bug else loss(out, BINARY))  # here


@sound
def log_of_probabilities_into_nll_loss(_):
    return on_output(5, lambda out: F.nll_loss((out + 1e-9).log(), CLASSES), nn.Softmax(1))


@sound
def focal_loss_through_nll_loss(_):
    return on_output(5, lambda out: F.nll_loss((1 - out.exp()) ** 2 * out, CLASSES), nn.LogSoftmax(1))


@sound
def stable_cross_entropy_by_hand(_):
    def loss(out):
        peak = out.amax(1, keepdim=True).detach()
        return ((out - peak).exp().sum(1).log() + peak[:, 0] + F.nll_loss(out, CLASSES, reduction="none")).mean()

    return on_output(5, loss)


@sound
def dice_beside_a_loss_on_logits(_):
    def loss(out):
        dice = 2 * (out.sigmoid() * ONE_HOT).sum() / (out.sigmoid().sum() + ONE_HOT.sum())
        return F.binary_cross_entropy_with_logits(out, ONE_HOT) + 1 - dice

    return on_output(5, loss)


@sound
def capped_logits(_):
    return on_output(5, lambda out: F.cross_entropy(30 * torch.tanh(out / 30), CLASSES))


# Ranges.


@faulty("target-range", "from -1 to 1")
def signs_as_binary_targets(bug):
    return on_output(1, lambda out: F.binary_cross_entropy_with_logits(out, 2 * BINARY - 1 if bug else BINARY))  # here


@faulty("target-range", "between 0 and 1")
def classes_1_and_2_in_a_binary_loss_by_hand(bug):
    y = BINARY + bug
    return on_output(1, lambda p: -(y * p.log() + (1 - y) * (1 - p).log()).mean(), nn.Sigmoid())  # here


@faulty("target-range", "-1 and 1")
def zeros_in_a_hinge_loss_by_hand(bug):
    return on_output(1, lambda out: F.relu(1 - (BINARY if bug else 2 * BINARY - 1) * out).mean())  # here


@faulty("output-range", "lies between 0 and 1")
def sigmoid_against_standardised_targets(bug):
    return on_output(12, lambda out: (out - X).square().mean(), *[nn.Sigmoid()] * bug)


@faulty("output-range", "lies between -2 and 2")
def scaled_tanh_against_larger_targets(bug):
    return on_output(1, lambda out: F.smooth_l1_loss((2 if bug else 40) * torch.tanh(out / 40), 8 * REAL))  # here


@faulty("output-range", "never negative")
def relu_before_a_loss_on_logits(bug):
    return on_output(1, lambda out: F.binary_cross_entropy_with_logits(out + 0, BINARY), *[nn.Softplus()] * bug)


@faulty("output-range", "adds up to 1")
def softmax_for_several_labels(bug):
    last = nn.Softmax(1) if bug else nn.Sigmoid()
    return on_output(5, lambda out: F.binary_cross_entropy(out, (X[:, :5] > 0).float()), last)


@sound
def softplus_for_noisy_positive_targets(_):
    return on_output(1, lambda out: F.mse_loss(out, REAL.abs() + 0.1 * X[:, 5:6]), nn.Softplus())


@sound
def sigmoid_stretched_over_ratings(_):
    return on_output(1, lambda out: F.mse_loss(1 + 4 * out, 1.0 + CLASSES[:, None]), nn.Sigmoid())


# Axes and shapes.


@faulty("wrong-axis", "single value")
def cross_entropy_with_one_logit(bug):
    loss = F.cross_entropy if bug else F.binary_cross_entropy_with_logits
    return on_output(1, lambda out: loss(out, BINARY))  # here


@faulty("wrong-axis", "single value")
def layer_norm_over_one_output(bug):
    return on_output(1, lambda out: F.mse_loss(out, REAL), *[nn.LayerNorm(1)] * bug)


def pooled(dim):
    def forward(m, x):
        hidden = m.body(x)
        return m.head((m.score(hidden).softmax(dim) * hidden).sum(1))  # here

    return classifier(forward, SEQUENCES, body=mlp(16), score=nn.Linear(16, 1), head=nn.Linear(16, 5))


@faulty("wrong-axis", "single value")
def attention_pooling_over_its_last_axis(bug):
    return pooled(-1 if bug else 1)


@faulty("mixed-samples", "across the batch")
def attention_pooling_over_the_batch(bug):
    return pooled(0 if bug else 1)


@faulty("wrong-axis", "across the 32 samples")
def log_softmax_over_the_batch(bug):
    return on_output(5, lambda out: F.nll_loss(out.log_softmax(0 if bug else 1), CLASSES))  # here


@faulty("wrong-axis", "across the 6 positions")
def log_softmax_over_time(bug):
    model, tags = mlp(5), SEQUENCES[..., :5].argmax(2).flatten()
    return model, lambda: F.nll_loss(model(SEQUENCES).log_softmax(1 if bug else 2).flatten(0, 1), tags)  # here


@faulty("wrong-axis", "normalize is taken across")
def normalised_over_the_batch(bug):
    forward = lambda m, x: m.head(8 * F.normalize(m.body(x), dim=0 if bug else 1))  # here
    return classifier(forward, body=mlp(16), head=nn.Linear(16, 5))


@sound
def contrastive_loss_in_both_directions(_):
    model = Net(lambda m, x: F.normalize(m.one(x)) @ F.normalize(m.other(x)).T / 0.3, one=mlp(8), other=mlp(8))
    both = lambda scores: -(scores.log_softmax(0).diag() + scores.log_softmax(1).diag()).mean()
    return model, lambda: both(model(X))


@sound
def ranking_over_the_batch(_):
    return on_output(1, lambda out: -(REAL.softmax(0) * out.log_softmax(0)).sum())


@sound
def attention_to_a_single_key(_):
    def forward(m, x):
        query, key = m.query(x), m.key(x[:, :1])
        return m.head((query + (query @ key.mT).softmax(-1) @ key).mean(1))

    return classifier(forward, SEQUENCES, query=nn.Linear(12, 16), key=nn.Linear(12, 16), head=nn.Linear(16, 5))


@faulty("broadcast", r"shape \(32, 1\) meets a target of shape \(32,\)")
def column_into_mse_loss(bug):
    return on_output(1, lambda out: F.mse_loss(out, REAL[:, 0] if bug else REAL))  # here


@faulty("broadcast", r"makes \(32, 32\)")
def row_of_log_probabilities_times_a_column_of_returns(bug):
    picked = lambda out: out.log_softmax(1)[torch.arange(32), CLASSES]
    return on_output(5, lambda out: -(picked(out) * (REAL if bug else REAL[:, 0])).mean())  # here


@faulty("broadcast", r"target of shape \(32, 32\)")
def target_blown_up_before_the_loss(bug):
    target = (REAL[:, 0] if bug else REAL) + 0.9 * X[:, :1]
    return on_output(1, lambda out: (out - target).abs().mean())  # here


@sound
def energy_distance_between_two_sets(_):
    return on_output(1, lambda out: 2 * (out - REAL[:, 0]).abs().mean() - (out - out.T).abs().mean())


@sound
def nearest_target_for_each_prediction(_):
    return on_output(1, lambda out: (out - REAL[:, 0]).square().amin(1).mean())


@sound
def several_quantiles_of_one_target(_):
    levels = torch.linspace(0.1, 0.9, 5)
    return on_output(5, lambda out: torch.maximum(levels * (REAL - out), (levels - 1) * (REAL - out)).mean())


@faulty("mixed-samples", "batch_first")
def transformer_without_batch_first(bug):
    layer = nn.TransformerEncoderLayer(12, 2, 24, 0.0, batch_first=not bug)
    forward = lambda m, x: m.head(m.layer(x).mean(1))  # here
    return classifier(forward, SEQUENCES, layer=layer, head=nn.Linear(12, 5))


@faulty("mixed-samples", "batch_first")
def language_model_without_batch_first(bug):
    return language_model(lambda m, x: m.gru(x)[0], gru=nn.GRU(16, 16, batch_first=not bug))  # here


@faulty("mixed-samples", "view puts an axis of length 32")
def two_directions_joined_by_view(bug):
    def forward(m, x):
        last = m.gru(x)[1]
        return m.head(last.view(len(x), -1) if bug else last.transpose(0, 1).flatten(1))  # here

    gru = nn.GRU(12, 8, batch_first=True, bidirectional=True)
    return classifier(forward, SEQUENCES, gru=gru, head=nn.Linear(16, 5))


@faulty("mixed-samples", "reshape puts an axis")
def channels_moved_by_reshape(bug):
    def forward(m, x):
        return m.head(m.conv(x.reshape(32, 12, 6) if bug else x.permute(0, 2, 1)).relu().mean(2))  # here

    return classifier(forward, SEQUENCES, conv=nn.Conv1d(12, 16, 3), head=nn.Linear(16, 5))


@faulty("mixed-samples", "view puts an axis of length 6")
def heads_split_by_view(bug):
    def forward(m, x):
        heads = m.body(x).view(32, 4, 6, 8) if bug else m.body(x).view(32, 6, 4, 8).transpose(1, 2)  # here
        return m.head(F.scaled_dot_product_attention(heads, heads, heads).transpose(1, 2).flatten(2).mean(1))

    return classifier(forward, SEQUENCES, body=nn.Linear(12, 32), head=nn.Linear(32, 5))


@sound
def time_major_transformer(_):
    layer = nn.TransformerEncoderLayer(12, 2, 24, 0.0)
    inputs = SEQUENCES.transpose(0, 1).contiguous()
    return classifier(lambda m, x: m.head(m.layer(x).mean(0)), inputs, layer=layer, head=nn.Linear(12, 5))


@sound
def time_major_tagger(_):
    model = Net(lambda m, x: m.head(m.lstm(x)[0]), lstm=nn.LSTM(12, 16), head=nn.Linear(16, 5))
    return model, lambda: F.cross_entropy(model(SEQUENCES).view(-1, 5), SEQUENCES[..., :5].argmax(2).flatten())


@sound
def one_long_sequence(_):
    return classifier(lambda m, x: m.head(m.lstm(x[:, None])[0][:, 0]), lstm=nn.LSTM(12, 16), head=nn.Linear(16, 5))


@sound
def attention_between_the_nodes_of_a_graph(_):
    def forward(m, x):
        hidden = m.body(x)
        return m.head(hidden + (hidden @ hidden.T).softmax(1) @ hidden)

    return classifier(forward, body=mlp(16), head=nn.Linear(16, 5))


# Sequence models that see their answer.


@faulty("visible-answer", "without a causal mask")
def mask_of_ones_and_zeros(bug):
    mask = torch.ones(10, 10).triu(1)
    layer = nn.TransformerEncoderLayer(16, 2, 24, 0.0, batch_first=True)
    return language_model(lambda m, x: m.layer(x, mask if bug else mask.bool()), layer=layer)  # here


@faulty("visible-answer", "without a causal mask")
def attention_by_hand_whose_mask_is_thrown_away(bug):
    def attend(m, x):
        scores, future = m.query(x) @ x.mT / 16, torch.ones(10, 10).triu(1).bool()
        scores.masked_fill(future, -torch.inf) if bug else scores.masked_fill_(future, -torch.inf)
        return x + scores.softmax(-1) @ x  # here

    return language_model(attend, query=nn.Linear(16, 16))


@faulty("visible-answer", "bidirectional")
def bidirectional_language_model(bug):
    lstm = nn.LSTM(16, 8 if bug else 16, batch_first=True, bidirectional=bug)
    return language_model(lambda m, x: m.lstm(x)[0], lstm=lstm)  # here


@faulty("visible-answer", "padding on both sides")
def convolution_that_is_not_causal(bug):
    conv = nn.Conv1d(16, 16, 3, padding=1 if bug else 2)
    return language_model(lambda m, x: m.conv(x.mT)[..., :10].mT.relu(), conv=conv)  # here


@faulty("visible-answer", "not shifted")
def targets_not_shifted(bug):
    return language_model(lambda m, x: m.gru(x)[0], 0 if bug else 1, gru=nn.GRU(16, 16, batch_first=True))


@sound
def copying_through_an_encoder_and_a_decoder(_):
    def forward(m, source, target):
        mask = nn.Transformer.generate_square_subsequent_mask(10)
        return m.head(m.transformer(m.embed(source), m.embed(target), tgt_mask=mask)).mT

    transformer = nn.Transformer(16, 2, 1, 1, 24, 0.0, batch_first=True)
    model = Net(forward, embed=nn.Embedding(20, 16), transformer=transformer, head=nn.Linear(16, 20))
    return model, lambda: F.cross_entropy(model(TOKENS[:, 1:], TOKENS[:, :-1]), TOKENS[:, 1:])


# Signs, terms and labels.


@faulty("loss-sign", "minimises the agreement")
def cross_entropy_by_hand_without_its_minus(bug):
    return on_output(5, lambda out: (1 if bug else -1) * out.log_softmax(1)[range(32), CLASSES].mean())  # here


@faulty("loss-sign", "minimises the agreement")
def dice_score_as_the_loss(bug):
    dice = lambda p: 2 * (p * ONE_HOT).sum() / (p.sum() + ONE_HOT.sum())  # here
    return on_output(5, lambda p: dice(p) if bug else 1 - dice(p), nn.Sigmoid())


@faulty("loss-sign", "cosine_similarity")
def similarity_as_the_loss(bug):
    return on_output(12, lambda out: (1 if bug else -1) * F.cosine_similarity(out, X).mean())  # here


@faulty("loss-sign", "maximises the error")
def negated_squared_error(bug):
    return on_output(1, lambda out: (-1 if bug else 1) * ((REAL - out) ** 2).mean())  # here


@sound
def policy_gradient_with_negative_rewards(_):
    return on_output(5, lambda out: (F.cross_entropy(out, CLASSES, reduction="none") * -REAL[:, 0].abs()).mean())


@sound
def adversarial_term_beside_the_task(_):
    return on_output(6, lambda out: F.cross_entropy(out[:, :5], CLASSES) - 0.1 * F.mse_loss(out[:, 5:], REAL))


@faulty("swamped-term", "and the term for another target")
def prices_beside_classes(bug):
    y = REAL * (500 if bug else 1)
    return on_output(6, lambda out: F.cross_entropy(out[:, :5], CLASSES) + F.mse_loss(out[:, 5:], y))  # here


@sound
def small_term_on_purpose(_):
    return on_output(6, lambda out: 1e-5 * F.cross_entropy(out[:, :5], CLASSES) + F.mse_loss(out[:, 5:], REAL))


@faulty("ignored-labels", "ignore_index")
def every_label_ignored(bug):
    labels = CLASSES.masked_fill(torch.arange(32) > (-1 if bug else 3), -100)
    return on_output(5, lambda out: F.cross_entropy(out, labels))  # here


@faulty("ignored-labels", "mask")
def mask_of_zeros(bug):
    mask = (torch.arange(32) > (99 if bug else 3)).float()
    return on_output(5, lambda out: (F.cross_entropy(out, CLASSES, reduction="none") * mask).mean())  # here


# The graph.


@faulty("cut-graph", r"\.detach\(\)")
def features_through_numpy(bug):
    def forward(m, x):
        hidden = m.body(x)
        return m.head(torch.from_numpy(np.tanh(hidden.detach().numpy())) if bug else hidden.tanh())  # here

    return classifier(forward, body=mlp(16), head=nn.Linear(16, 5))


@faulty("cut-graph", "argmax")
def argmax_before_the_loss(bug):
    def loss(out):
        guess = out.argmax(1).float().requires_grad_() if bug else out.softmax(1) @ torch.arange(5.0)  # here
        return F.mse_loss(guess, CLASSES.float())

    return on_output(5, loss)


@faulty("cut-graph", "threshold")
def threshold_between_layers(bug):
    forward = lambda m, x: m.head((m.body(x) > 0).float() if bug else m.body(x).sigmoid())  # here
    return classifier(forward, body=mlp(16), head=nn.Linear(16, 5))


@faulty("cut-graph", r"torch\.tensor\(\)")
def losses_gathered_in_a_new_tensor(bug):
    def loss(out):
        parts = [F.mse_loss(out[:, :1], REAL), F.mse_loss(out[:, 1:], BINARY)]
        return (torch.tensor(parts, requires_grad=True) if bug else torch.stack(parts)).sum()  # here

    return on_output(2, loss)


@faulty("cut-graph", r"\.data")
def weight_used_through_data(bug):
    def forward(m, x):
        return m.head(F.linear(x, m.first.weight.data if bug else m.first.weight).relu())  # here

    model = Net(forward, first=nn.Linear(12, 16, bias=False), head=nn.Linear(16, 5))
    return model, lambda: F.cross_entropy(model(X), CLASSES)


@faulty("cut-graph", "layers branch")
def branch_detached(bug):
    forward = lambda m, x: m.head(x + (m.branch(x).detach() if bug else m.branch(x)))  # here
    return classifier(forward, branch=mlp(12), head=mlp(5))


@faulty("cut-graph", "reentrant checkpoint")
def reentrant_checkpoint_on_data(bug):
    forward = lambda m, x: m.head(checkpoint(m.body, x, use_reentrant=bug))  # here
    return classifier(forward, body=mlp(16), head=nn.Linear(16, 5))


@faulty("cut-graph", r"a term of the loss .* \.item\(\)")
def term_added_as_a_number(bug):
    def loss(out):
        extra = F.mse_loss(out[:, 5:], REAL)
        return F.cross_entropy(out[:, :5], CLASSES) + 0.5 * (extra.item() if bug else extra)  # here

    return on_output(6, loss)


@faulty("cut-graph", r"a term of the loss .* \.data")
def penalty_on_the_weights_data(bug):
    model = mlp(5)
    penalty = lambda: sum((p.data if bug else p).abs().sum() for p in model.parameters())  # here
    return model, lambda: F.cross_entropy(model(X), CLASSES) + 1e-3 * penalty()


@faulty("cut-graph", "sign in the loss has zero slope")
def sign_in_the_loss(bug):
    return on_output(1, lambda out: F.mse_loss(out.sign() if bug else out, 2 * BINARY - 1))  # here


@sound
def teacher_inside_the_model(_):
    model = Net(lambda m, x: (m.student(x), m.teacher(x).detach().softmax(1)), student=mlp(5), teacher=mlp(5))
    loss = lambda out, p: (p * p.log()).sum() - (p * out.log_softmax(1)).sum()
    return model, lambda: loss(*model(X))


@sound
def straight_through_loss(_):
    def loss(out):
        smooth, errors = F.cross_entropy(out, CLASSES), (out.argmax(1) != CLASSES).float().mean()
        return smooth + (errors - smooth).detach()

    return on_output(5, loss)


@sound
def metrics_beside_the_loss(_):
    def loss(out):
        value = F.cross_entropy(out, CLASSES)
        torch.tensor([value.item(), np.mean(out.detach().numpy().argmax(1) == CLASSES.numpy())])
        return value / value.item() + 0.5

    return on_output(5, loss)


class _Round(torch.autograd.Function):
    forward = staticmethod(lambda _, x: x.round())
    backward = staticmethod(lambda _, gradient: gradient)


@sound
def custom_function_with_a_gradient(_):
    return classifier(lambda m, x: m.head(_Round.apply(4 * m.body(x))), body=mlp(16), head=nn.Linear(16, 5))


@faulty("unregistered-layer", "not registered")
def layers_in_a_dict(bug):
    parts = {"first": nn.Linear(12, 16)}
    forward = lambda m, x: m.head(m.parts["first"](x).relu())  # here
    return classifier(forward, parts=parts if bug else nn.ModuleDict(parts), head=nn.Linear(16, 5))


@faulty("unregistered-layer", "created inside forward")
def parameter_made_in_forward(bug):
    def forward(m, x):
        weight = nn.Parameter(torch.randn(16, 5) / 4) if bug else m.weight  # here
        return m.body(x) @ weight

    return classifier(forward, body=mlp(16, nn.ReLU()), weight=nn.Parameter(torch.randn(16, 5) / 4))


@sound
def initial_state_that_asks_for_a_gradient(_):
    forward = lambda m, x: m.head(m.gru(x, torch.zeros(1, 32, 16).requires_grad_())[0][:, -1])
    return classifier(forward, SEQUENCES, gru=nn.GRU(12, 16, batch_first=True), head=nn.Linear(16, 5))


@sound
def frozen_layer_in_a_list(_):
    fixed = [nn.Linear(16, 16).requires_grad_(False)]
    return classifier(lambda m, x: m.head(m.fixed[0](m.body(x))), body=mlp(16), fixed=fixed, head=nn.Linear(16, 5))


@faulty("input-scale", "feature 3 has size 2,000")
def year_among_the_features(bug):
    forward = lambda m, x: m.body(x)  # here
    return classifier(forward, X + 2000 * bug * (torch.arange(12) == 3), body=mlp(5, nn.BatchNorm1d(5)))


@sound
def raw_features_into_batch_norm(_):
    body = nn.Sequential(nn.BatchNorm1d(12), mlp(5))
    return classifier(lambda m, x: m.body(x), X * torch.logspace(0, 3, 12), body=body)


# More of each kind.


@faulty("loss-sign", "Half of the binary cross-entropy")
def binary_cross_entropy_without_its_negatives(bug):
    def loss(p):
        positives = BINARY * p.log()  # here
        return -(positives if bug else positives + (1 - BINARY) * (1 - p).log()).mean()

    return on_output(1, loss, nn.Sigmoid())


@faulty("target-range", "look like logits")
def a_teachers_logits_as_soft_labels(bug):
    return on_output(5, lambda out: F.cross_entropy(out, X[:, :5] if bug else X[:, :5].softmax(1)))  # here


@faulty("broadcast", "number of the sample's class")
def squared_error_against_class_numbers(bug):
    return on_output(5, lambda out: F.mse_loss(out, CLASSES[:, None].float() if bug else ONE_HOT))  # here


@sound
def one_column_of_a_softmax_for_a_common_class(_):
    return on_output(2, lambda p: F.binary_cross_entropy(p[:, 1], (X[:, 0] > -1).float()), nn.Softmax(1))


@sound
def gaussian_policy_with_a_bounded_mean(_):
    policy = lambda mean: torch.distributions.Normal(mean, 1.0)
    return on_output(2, lambda mean: -(policy(mean).log_prob(2 * X[:, :2]).sum(1) * (3 + X[:, 4])).mean(), nn.Tanh())


def with_positions(batch_first, along_time):
    def forward(m, x):
        x = m.embed(x)
        return m.layer(x + (m.positions[None, :6] if along_time else m.positions[:32, None]))  # here

    layer = nn.TransformerEncoderLayer(16, 2, 24, 0.0, batch_first=batch_first)
    body = Net(forward, embed=nn.Linear(12, 16), layer=layer, positions=nn.Parameter(0.1 * torch.randn(40, 16)))
    return body, nn.Linear(16, 5)


@faulty("mixed-samples", "position encoding varies along a dimension of length 32")
def position_encoding_along_the_batch(bug):
    body, head = with_positions(True, not bug)
    return classifier(lambda m, x: m.head(m.body(x).mean(1)), SEQUENCES, body=body, head=head)


@faulty("mixed-samples", "batch_first")
def tagger_without_batch_first(bug):
    model = nn.Sequential(*with_positions(not bug, True))
    return model, lambda: F.cross_entropy(model(SEQUENCES).mT, SEQUENCES[..., :5].argmax(2))


@faulty("mixed-samples", "flattened in different orders")
def time_major_logits_against_batch_major_targets(bug):
    def mix(m, x):
        hidden = m.gru(x.transpose(0, 1))[0]
        return hidden if bug else hidden.transpose(0, 1)

    return language_model(mix, gru=nn.GRU(16, 16))


@faulty("mixed-samples", "view puts an axis of length 32")
def towers_joined_along_the_batch(bug):
    forward = lambda m, x: m.head(torch.cat([m.one(x), m.other(x)], 0 if bug else 1).view(32, -1))  # here
    return classifier(forward, one=mlp(12), other=mlp(12), head=nn.Linear(24, 5))


@faulty("cut-graph", "without rsample")
def latent_sampled_without_a_gradient(bug):
    def forward(m, x):
        mean = m.encoder(x)
        posterior = torch.distributions.Normal(mean, 0.1)
        return m.decoder(posterior.sample() if bug else posterior.rsample()), mean  # here

    model = Net(forward, encoder=mlp(12), decoder=mlp(12))
    loss = lambda out, mean: F.mse_loss(out, X) + mean.square().mean()
    return model, lambda: loss(*model(X))


@faulty("cut-graph", "at every time step")
def state_detached_at_every_time_step(bug):
    def forward(m, x):
        state = torch.zeros(32, 16)
        for step in x.unbind(1):
            state = m.cell(step, state.detach() if bug else state)  # here
        return m.head(state)

    return classifier(forward, SEQUENCES, cell=nn.GRUCell(12, 16), head=nn.Linear(16, 5))


@faulty("cut-graph", "no_grad")
def untrained_trunk_under_no_grad(bug):
    def forward(m, x):
        with torch.set_grad_enabled(not bug):
            features = m.body(x)  # here
        return m.head(features)

    return classifier(forward, body=mlp(16), head=nn.Linear(16, 5))


@sound
def random_features_frozen_on_purpose(_):
    return classifier(lambda m, x: m.head(m.body(x)), body=mlp(16).requires_grad_(False), head=nn.Linear(16, 5))


@faulty("loss-sign", "minimises the agreement")
def log_prob_of_a_distribution_without_its_minus(bug):
    likelihood = lambda out: torch.distributions.Categorical(logits=out).log_prob(CLASSES).mean()  # here
    return on_output(5, lambda out: likelihood(out) if bug else -likelihood(out))


@faulty("loss-input", "errors cancel")
def square_of_the_mean_error(bug):
    return on_output(1, lambda out: (out - REAL).mean() ** 2 if bug else ((out - REAL) ** 2).mean())  # here


@sound
def penalty_on_the_mean_error(_):
    return on_output(1, lambda out: F.l1_loss(out, REAL) + (out - REAL).mean() ** 2)


@faulty("unrelated-targets", "shifted twice")
def labels_shifted_twice(bug):
    model = Net(lambda m, x: m.head(m.embed(x)), embed=nn.Embedding(20, 16), head=nn.Linear(16, 20))
    inputs, labels = (TOKENS[:, :-1], TOKENS[:, 1:]) if bug else (TOKENS, TOKENS)
    return model, lambda: F.cross_entropy(model(inputs)[:, :-1].mT, labels[:, 1:])  # here


@faulty("mixed-samples", "view puts an axis of length 5")
def channels_taken_for_the_last_dimension(bug):
    model, tags = nn.Conv1d(6, 5, 1), SEQUENCES[:, :5].argmax(1).flatten()
    rows = lambda out: out.view(-1, 5) if bug else out.mT.flatten(0, 1)  # here
    return model, lambda: F.cross_entropy(rows(model(SEQUENCES)), tags)


@faulty("wrong-axis", "across the 32 samples")
def softmax_over_a_column_of_scores(bug):
    return on_output(1, lambda p: F.binary_cross_entropy(p, BINARY), nn.Softmax(0) if bug else nn.Sigmoid())


@faulty("wrong-axis", "across the 32 samples")
def softmax_by_hand_over_everything(bug):
    total = lambda scores: scores.sum() if bug else scores.sum(1, keepdim=True)  # here
    return on_output(5, lambda out: -(ONE_HOT * ((scores := out.exp()) / total(scores)).log()).mean())


@faulty("cut-graph", "Variable")
def features_wrapped_in_a_variable(bug):
    forward = lambda m, x: m.head(torch.autograd.Variable(m.body(x)) if bug else m.body(x))  # here
    return classifier(forward, body=mlp(16), head=nn.Linear(16, 5))


@faulty("unregistered-layer", "created inside forward")
def recurrent_layer_made_in_forward(bug):
    def forward(m, x):
        lstm = nn.LSTM(12, 16, batch_first=True) if bug else m.lstm  # here
        return m.head(lstm(x)[0][:, -1])

    return classifier(forward, SEQUENCES, lstm=nn.LSTM(12, 16, batch_first=True), head=nn.Linear(16, 5))


@sound
def probability_of_a_miss(_):
    return on_output(5, lambda p: ((1 - p) * ONE_HOT).sum(1).mean(), nn.Softmax(1))


@sound
def energy_of_the_right_class(_):
    return on_output(5, lambda energy: (energy.gather(1, CLASSES[:, None])[:, 0] + (-energy).logsumexp(1)).mean())
