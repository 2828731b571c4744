"""Language models: `llm.load` opens a GGUF file or a transformers folder."""

from tallow.llm.model import LanguageModel as LanguageModel
from tallow.llm.model import load as load
