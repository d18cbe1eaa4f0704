"""data=shakespeare and data=text, and the tokenizer that model=hf brings to any text."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from lockstep.core.errors import UserError
from lockstep.data.dataset import DataSet
from lockstep.data.shakespeare import shakespeare
from lockstep.data.text import Reading, holds_ids, text_data
from lockstep.data.tokens import TextSplitting
from lockstep.data.vocabulary import Vocabulary
from lockstep.experiments.schema.data import Corpus, OwnText
from lockstep.experiments.schema.model import AnyModel, Hf


def build_text(config: Corpus, model: AnyModel, root: Path, trained: Vocabulary | None) -> DataSet:
    """`trained` is the vocabulary of a model that is only to be scored, on a text that it need not have met."""
    legacy = config.preparation == "legacy"
    vocabulary = trained or _vocabulary(config, model)
    if vocabulary and not (trained or legacy):
        vocabulary = vocabulary.with_start()
    if not isinstance(config, OwnText):
        splitting = TextSplitting(config.context, config.val_fraction, None, config.train_tokens)
        return text_data(shakespeare(root, config.download), None, root, splitting, vocabulary)
    path = Path(config.path).expanduser()
    test_path = Path(config.test_path).expanduser() if config.test_path else None
    finds_copies = config.duplicates == "auto" and not legacy and not (trained and test_path == path)
    splitting = TextSplitting(
        config.context, config.val_fraction, config.test_fraction, config.train_tokens, finds_copies and not trained
    )
    reading = Reading(None if legacy else config.field, has_headers=not legacy, drops_copies=finds_copies)
    return text_data(path, test_path, root, splitting, vocabulary, config.dtype, reading)


def with_own_tokenizer(data: DataSet, model: AnyModel, legacy: bool) -> DataSet:
    """A Dataset's ids are those of the model's tokenizer, if it has one, so that prompts and samples are text."""
    if isinstance(model, Hf) and data.task == "language":
        with suppress(UserError):
            vocabulary = Vocabulary.of_tokenizer(model.name)
            return replace(data, vocabulary=vocabulary if legacy else vocabulary.with_start())
    return data


def _vocabulary(config: Corpus, model: AnyModel) -> Vocabulary | None:
    """Load the tokenizer that the config asks for. None if the vocabulary follows from the data."""
    if config.tokenizer not in ("auto", "characters"):
        return Vocabulary.of_tokenizer(config.tokenizer)
    if config.tokenizer == "characters" or not isinstance(model, Hf):
        return None
    try:
        return Vocabulary.of_tokenizer(model.name)
    except UserError:
        if isinstance(config, OwnText) and holds_ids(Path(config.path).expanduser()):
            return None  # only a sample of text would need it
        raise
