"""Tiny texts, tokenizers and language models, which need no network."""

import random
from functools import partial
from pathlib import Path

import torch
from torch import nn

from lockstep.data.custom import from_datasets
from lockstep.data.splitting import Holdout
from lockstep.data.text import text_data
from lockstep.data.tokens import TextSplitting
from lockstep.models import gpt

WORDS = ["the", "king", "queen", "café", "<b>", "speaks", "and", "sleeps.\n", "\n\n", "  ", "夜"]
TEXT = " ".join(random.Random(0).choices(WORDS, k=400))
CHARACTERS = sorted(set(TEXT))
CONTEXT, VOCABULARY = 12, len(CHARACTERS)
GPT = partial(gpt.GPT, VOCABULARY, width=16, depth=2, heads=2)


def write(text=TEXT, name="text.txt"):
    Path(name).parent.mkdir(exist_ok=True, parents=True)
    Path(name).write_bytes(text.encode())
    return Path(name)


def read(path, test_path=None, vocabulary=None, dtype="uint16", context=CONTEXT, **cuts):
    return text_data(Path(path), test_path, Path("root"), TextSplitting(context, **cuts), vocabulary, dtype)


def corpus(**cuts):
    return read("text.txt" if Path("text.txt").exists() else write(), **cuts)


def whole(split):
    return split.take(torch.arange(split.size))


class Padded(torch.utils.data.Dataset):
    """Sequences of very different lengths, as next-token pairs or as Hugging Face's dicts."""

    vocab_size = VOCABULARY

    def __init__(self, form="dict"):
        self.form = form

    def __len__(self):
        return 30

    def __getitem__(self, index):
        ids = torch.randint(VOCABULARY, (CONTEXT,), generator=torch.Generator().manual_seed(index))
        mask = torch.arange(CONTEXT) < 3 + index * 7 % (CONTEXT - 2)
        mask = mask.flip(0) if self.form == "left" else mask
        ids, labels = ids * mask, ids.where(mask, -100)
        if self.form == "pair":
            return ids[:-1], labels[1:]
        return {"input_ids": ids, "attention_mask": mask.long(), "labels": labels}


def own(dataset, **options):
    return from_datasets({"train": dataset, "test": dataset}, Path("root"), Holdout(), **options)


class Recurrent(nn.Module):
    def __init__(self, vocab_size=VOCABULARY, bidirectional=False):
        super().__init__()
        self.embedding = nn.Embedding(vocab_size, 8)
        self.rnn = nn.GRU(8, 8, batch_first=True, bidirectional=bidirectional)
        self.head = nn.Linear(16 if bidirectional else 8, vocab_size)

    def forward(self, ids):
        return self.head(self.rnn(self.embedding(ids))[0])


def tokenizer(kind="bytes"):
    """A byte-level BPE as GPT-2's, or one that marks the start of a text and merges across spaces, as Llama 2's."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
    from transformers import PreTrainedTokenizerFast

    backend, alphabet = Tokenizer(models.BPE()), []
    if kind == "bytes":
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    else:
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(split=False), decoders.Metaspace()
    options = {"vocab_size": len(alphabet) + 40, "special_tokens": ["<end>"], "initial_alphabet": alphabet}
    backend.train_from_iterator([TEXT], trainers.BpeTrainer(show_progress=False, **options))
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>")


def llama(vocab_size=VOCABULARY, **options):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "max_position_embeddings": 32}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    return LlamaForCausalLM(LlamaConfig(vocab_size=vocab_size, use_cache=False, **sizes, **heads, **options))


def llama_folder(name="llama"):
    """A pretrained model, with its tokenizer and a tied head."""
    (own_tokenizer := tokenizer()).save_pretrained(name)
    (model := llama(len(own_tokenizer), tie_word_embeddings=True)).save_pretrained(name)
    return model, own_tokenizer


def reviews():
    return [(f"the {word} {verb}", word) for word in ("king", "queen") for verb in ("speaks", "and " * 9, "")] * 8
