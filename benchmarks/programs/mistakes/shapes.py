"""Mistakes of axes: broadcasts, samples that mix, and sequence models that can see their answer."""

import torch
import torch.nn.functional as F
import transformers
from torch import nn

from benchmarks.programs import libraries
from benchmarks.programs.datasets import SENTENCE, TOPICS, WORDS, Data, digits, language, topics
from benchmarks.programs.libraries import WIDTH
from benchmarks.programs.parts import adamw, evaluate, train
from benchmarks.programs.program import mistake, sound

MIXES = "other samples|across the batch|along the batch|mix"


class _TopicEncoder(nn.Module):
    """Reads the topic from a first position that holds no word, so all that it knows comes through attention."""

    def __init__(self, batch_first, transposes):
        super().__init__()
        self.embedding, self.encoder = nn.Embedding(WORDS + 1, WIDTH), libraries.encoder(batch_first)
        self.head, self.transposes = nn.Linear(WIDTH, TOPICS), transposes

    def forward(self, words):
        states = self.embedding(F.pad(words, (1, 0), value=libraries.SPARE_WORD))
        return self.head(self.encoder(states.transpose(0, 1))[0] if self.transposes else self.encoder(states)[:, 0])


@mistake("code", pattern="batch_first|" + MIXES)
def encoder_attends_along_the_batch(trial):
    model = _TopicEncoder(batch_first=not trial.bug, transposes=False)
    train(trial, model, topics().batches(150))
    return evaluate(model, topics())


@mistake("code", pattern="causal|mask|later position|future|answer")
def decoder_without_a_causal_mask(trial):
    class Continuer(nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding, self.head = libraries.WordsAndPlaces(), nn.Linear(WIDTH, WORDS)
            self.transformer = nn.Transformer(WIDTH, 2, 1, 1, WIDTH, dropout=0.0, batch_first=True)

        def forward(self, words):
            mask = None if trial.bug else nn.Transformer.generate_square_subsequent_mask(words.shape[1])
            states = self.embedding(words)
            return self.head(self.transformer(states[:, :1], states, tgt_mask=mask))

    # Some words are random, so that looking ahead pays better than learning the language.
    words = torch.cat([language().inputs, language().targets[:, -1:]], 1)[:, :5]
    noisy = torch.where(torch.rand(words.shape) < 0.3, torch.randint(WORDS, words.shape), words)
    model = Continuer()
    train(trial, model, Data(noisy[:, :-1], noisy[:, 1:]).batches(250), optimizer=adamw(model, 1e-2))
    model.eval()
    return Data(words[:, :2], words[:, 2]).error(lambda start: model(start)[:, -1])


@mistake("code", "data", pattern="shift|answer|equal.* input|same as.* input|copy")
def labels_not_shifted(trial):
    model = libraries.gpt2()

    def loss(words, following):
        return F.cross_entropy(model(words).logits.transpose(1, 2), words if trial.bug else following)  # source

    train(trial, model, language().batches(120, 16), loss)
    return evaluate(model, language())


@mistake("code", pattern="broadcast")
def ratings_as_a_vector_against_a_column(trial):
    data, model = Data(topics().inputs, topics().targets - 1.5), libraries.bert(labels=1)

    def loss(words, ratings):
        output = model(words).logits
        return F.huber_loss(output if trial.bug else output.squeeze(-1), ratings)  # source

    train(trial, model, data.batches(120), loss)
    return evaluate(model, data)


@mistake("code", pattern="view|reshape|permute|transpose")
def logits_reshaped_where_a_permute_was_meant(trial):
    class Tagger(nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding, self.head = nn.Embedding(WORDS, 24), nn.Linear(24, WORDS)
            self.gru = nn.GRU(24, 24, batch_first=True)

        def forward(self, words):
            return self.head(self.gru(self.embedding(words))[0])

    model = Tagger()

    def loss(words, following):
        logits = model(words)
        classes_second = logits.reshape(-1, WORDS, SENTENCE) if trial.bug else logits.permute(0, 2, 1)  # source
        return F.cross_entropy(classes_second, following)  # source

    train(trial, model, language().batches(150, 16), loss, adamw(model, 1e-2))
    return evaluate(model, language())


@sound
def encoder_fed_with_time_first(trial):
    model = _TopicEncoder(batch_first=False, transposes=True)
    train(trial, model, topics().batches(150, SENTENCE + 1))
    return evaluate(model, topics())


@sound
def contrastive_loss_over_the_batch(trial):
    data, model = topics(), transformers.BertModel(libraries.bert_config(), add_pooling_layer=False)

    def embed(words):
        return F.normalize(model(words).last_hidden_state.mean(1))

    def loss(words, _):
        first, second = embed(torch.cat(words.chunk(2, 1))).chunk(2)
        similarity = first @ second.T / 0.3
        return -(similarity.log_softmax(0).diag() + similarity.log_softmax(1).diag()).mean() / 2

    train(trial, model, data.batches(120), loss)
    model.eval()
    words, labels = data.held_out
    similarity, same_topic = (embed(words) @ embed(words).T).detach(), labels[:, None] == labels
    return 1 - (similarity[same_topic].mean() - similarity[~same_topic].mean())


@sound
def graph_convolution_mixes_its_rows(trial):
    class GraphNetwork(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Linear(64, 32), nn.Linear(32, 10)

        def forward(self, nodes):
            neighbours = torch.cdist(nodes, nodes).topk(3, largest=False).indices
            return self.second(self.first(nodes)[neighbours].mean(1).relu())

    model = GraphNetwork()
    train(trial, model, digits().batches(150, 128), optimizer=adamw(model, 1e-2))
    return evaluate(model, digits())
