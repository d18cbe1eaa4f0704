"""data=shakespeare and data=text, and the tokenizer that model=hf brings to any text."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from lockstep.core.errors import UserError
from lockstep.data.dataset import DataSet
from lockstep.data.shakespeare import shakespeare
from lockstep.data.text import holds_ids, text_data
from lockstep.data.tokens import TextSplitting
from lockstep.data.vocabulary import Vocabulary
from lockstep.experiments.schema.data import Corpus, OwnText
from lockstep.experiments.schema.model import AnyModel, Hf


def build_text(config: Corpus, model: AnyModel, root: Path, vocabulary: Vocabulary | None) -> DataSet:
    vocabulary = vocabulary or _vocabulary(config, model)
    if not isinstance(config, OwnText):
        splitting = TextSplitting(config.context, config.val_fraction, None, config.train_tokens)
        return text_data(shakespeare(root, config.download), None, root, splitting, vocabulary)
    splitting = TextSplitting(config.context, config.val_fraction, config.test_fraction, config.train_tokens)
    test_path = Path(config.test_path).expanduser() if config.test_path else None
    return text_data(Path(config.path).expanduser(), test_path, root, splitting, vocabulary, config.dtype)


def with_own_tokenizer(data: DataSet, model: AnyModel) -> DataSet:
    """A Dataset's ids are those of the model's tokenizer, if it has one, so that prompts and samples are text."""
    if isinstance(model, Hf) and data.task == "language":
        with suppress(UserError):
            return replace(data, vocabulary=Vocabulary.of_tokenizer(model.name))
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
