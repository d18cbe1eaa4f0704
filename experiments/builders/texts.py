"""data=shakespeare and data=text."""

from pathlib import Path

from lockstep.data.dataset import DataSet
from lockstep.data.shakespeare import shakespeare
from lockstep.data.text import text_data
from lockstep.data.tokens import Cuts
from lockstep.data.vocabulary import Vocabulary
from lockstep.experiments.schema.data import Corpus, OwnText


def build_text(config: Corpus, root: Path) -> DataSet:
    vocabulary = None
    if config.tokenizer not in ("auto", "characters"):
        vocabulary = Vocabulary.of_tokenizer(config.tokenizer)
    if not isinstance(config, OwnText):
        cuts = Cuts(config.context, config.val_fraction, None, config.train_tokens)
        return text_data(shakespeare(root, config.download), None, root, cuts, vocabulary)
    cuts = Cuts(config.context, config.val_fraction, config.test_fraction, config.train_tokens)
    test_path = Path(config.test_path).expanduser() if config.test_path else None
    return text_data(Path(config.path).expanduser(), test_path, root, cuts, vocabulary, config.dtype)
