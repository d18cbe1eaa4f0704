"""Recurrent layers, attention and embeddings."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from tests.conformance.case import CLASSES, LENGTH, VOCABULARY, WIDTH, Case, adamw, sequence, tokens


class Recurrent(nn.Module):
    def __init__(self, kind, **options):
        super().__init__()
        self.rnn = kind(WIDTH, 4, batch_first=True, **options)
        self.head = nn.Linear(8 if self.rnn.bidirectional else 4, CLASSES)

    def forward(self, x):
        self.rnn.flatten_parameters()
        return self.head(self.rnn(x)[0][:, -1])


class Unrolled(nn.Module):
    def __init__(self, cell):
        super().__init__()
        self.cell = cell(WIDTH, 4)
        self.head = nn.Linear(4, CLASSES)

    def forward(self, x):
        state = None
        for column in x.unbind(1):
            state = self.cell(column, state)
        return self.head(state[0] if isinstance(state, tuple) else state)


class Packed(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.rnn = nn.GRU(WIDTH, 4, batch_first=True)
        self.head = nn.Linear(4, CLASSES)

    def forward(self, ids):
        lengths = (ids != 0).sum(1)
        packed = pack_padded_sequence(self.embedding(ids), lengths, batch_first=True, enforce_sorted=False)
        states, _ = pad_packed_sequence(self.rnn(packed)[0], batch_first=True)
        return self.head(states.sum(1) / lengths[:, None])


class Encoder(nn.Module):
    def __init__(self, dropout=0.1):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, 8)
        layer = nn.TransformerEncoderLayer(8, 2, 12, dropout, "gelu", batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
        self.head = nn.Linear(8, CLASSES)

    def forward(self, ids):
        return self.head(self.encoder(self.embedding(ids), src_key_padding_mask=ids == 0)[:, 0])


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.queries = nn.Parameter(torch.randn(3, 1, WIDTH))
        self.decoder = nn.TransformerDecoder(nn.TransformerDecoderLayer(WIDTH, 2, 8, 0.0, norm_first=True), 1)
        self.head = nn.Linear(WIDTH, CLASSES)

    def forward(self, x):
        mask = nn.Transformer.generate_square_subsequent_mask(3)
        return self.head(self.decoder(self.queries.expand(-1, len(x), -1), x.transpose(0, 1), tgt_mask=mask)[-1])


class Translator(nn.Module):
    """Its masks are buffers, whose values torch compares with a causal mask."""

    def __init__(self):
        super().__init__()
        self.transformer = nn.Transformer(WIDTH, 2, 1, 1, 8, dropout=0.1, batch_first=True)
        self.register_buffer("causal", nn.Transformer.generate_square_subsequent_mask(LENGTH), persistent=False)

    def forward(self, x):
        return self.transformer(x, x.flip(1), src_mask=self.causal.T, tgt_mask=self.causal)[:, 1, :CLASSES]


class CachedMask(nn.Module):
    """The mask spans the batch, so that a short batch replaces it."""

    def __init__(self):
        super().__init__()
        self.head = nn.Linear(WIDTH, CLASSES)
        self.size, self.mask = 0, None

    def forward(self, x):
        if self.size != len(x):
            self.size, self.mask = len(x), torch.ones(len(x), WIDTH).bool() & (torch.arange(WIDTH) < 2)
        return self.head(x.masked_fill(self.mask, 0))


class Counts(nn.Module):
    """Writes into tensors that it has just made, as a graph network does."""

    def __init__(self):
        super().__init__()
        self.head = nn.Linear(VOCABULARY, CLASSES)

    def forward(self, ids):
        scores = self.head(F.one_hot(ids, VOCABULARY).float())
        sums = torch.zeros(len(ids), VOCABULARY, CLASSES).scatter_add_(1, ids[..., None].expand_as(scores), scores)
        logits = torch.empty(len(ids), CLASSES)
        logits[:] = sums.tanh().sum(1)
        return logits


class CrossAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(WIDTH, 2, add_bias_kv=True, kdim=4, vdim=2, batch_first=True)
        self.head = nn.Linear(WIDTH, CLASSES)

    def forward(self, x):
        mixed, weights = self.attention(x, x[..., :4], x[..., 4:])
        return self.head(mixed.mean(1)) + weights[:, 0, :CLASSES]


class TiedLanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.norm = nn.RMSNorm(WIDTH)
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.head.weight = self.embedding.weight
        self.register_buffer("positions", torch.randn(LENGTH, WIDTH), persistent=False)

    def forward(self, ids):
        x = self.embedding(ids) + self.positions
        x = x + F.scaled_dot_product_attention(*self.qkv(x)[:, None].chunk(3, -1), is_causal=True)[:, 0]
        return self.head(self.norm(x))[:, -1, :CLASSES]


class Words(nn.Module):
    def __init__(self, kind=nn.Embedding, **options):
        super().__init__()
        self.embedding = kind(VOCABULARY, WIDTH, **options)
        self.head = nn.Linear(WIDTH, CLASSES)

    def forward(self, ids):
        x = self.embedding(ids)
        return self.head((x.mean(1) if x.ndim == 3 else x).tanh())


class FunctionalPadding(nn.Module):
    """No module tells of the padding, and only a rare token is the padding."""

    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.randn(VOCABULARY, CLASSES))

    def forward(self, ids):
        return F.embedding(ids, self.table, padding_idx=VOCABULARY - 1).mean(1)


def sparse_sgd(model):
    """torch's weight decay takes no sparse gradient."""
    groups = [{"params": model.embedding.parameters(), "weight_decay": 0.0}, {"params": model.head.parameters()}]
    return torch.optim.SGD(groups, lr=0.3, momentum=0.9, weight_decay=0.05)


CASES = {
    "lstm": Case(partial(Recurrent, nn.LSTM, num_layers=2, dropout=0.2), sequence, by_rank=True, in_turn="no rule"),
    "bidirectional_gru": Case(partial(Recurrent, nn.GRU, bidirectional=True), sequence, optimizer=adamw),
    "lstm_cell": Case(partial(Unrolled, nn.LSTMCell), sequence),
    "gru_cell": Case(partial(Unrolled, nn.GRUCell), sequence),
    "packed_sequence": Case(Packed, tokens, in_turn="no rule"),
    "transformer_encoder": Case(Encoder, tokens, by_rank=True),
    "transformer_decoder": Case(Decoder, sequence),
    "transformer": Case(Translator, sequence, by_rank=True),
    "cached_mask": Case(CachedMask),
    "one_hot_and_new_tensors": Case(Counts, tokens),
    "multihead_attention": Case(CrossAttention, sequence),
    "tied_language_model": Case(TiedLanguageModel, tokens),
    "embedding_padding_idx": Case(partial(Words, padding_idx=0), tokens),
    "functional_padding_idx": Case(FunctionalPadding, tokens),
    "embedding_max_norm": Case(partial(Words, max_norm=1.0), tokens, in_turn="no rule"),
    "embedding_scaled_by_frequency": Case(partial(Words, scale_grad_by_freq=True), tokens, by_rank=True),
    "sparse_embedding": Case(partial(Words, sparse=True), tokens, optimizer=sparse_sgd, in_turn="sparse"),
    "embedding_bag": Case(partial(Words, nn.EmbeddingBag), tokens, in_turn="no rule"),
}
