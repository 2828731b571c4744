"""A byte-level tokenizer of a few hundred tokens with a chat template, as a folder and as GGUF metadata."""

import functools
import json

import gguf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

VOCABULARY_SIZE = 331
SPECIALS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message.role + '\\n' + message.content | trim + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
TEXTS = [
    "The user and the assistant talk: what's the capital of France? It's Paris, they've said since 1789.",
    "  two spaces,\ttabs\t\t and\r\nlines\n\n\n   indented_code(x[10] + 3.14159)   ",
    "Größe, naïve café, cafe\u0301, Ελληνικά, Русский язык, עברית, العربية ١٢٣",
    "日本語のテキスト、中文文本。한국어 हिन्दी ภาษาไทย",
    "👩\u200d👩\u200d👧 🦙 \U0001d518 \u00a0\u2003\ufeff DON'T ½ ²",
    " ",
    "",
]


@functools.cache
def trained():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    )
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY_SIZE,
        special_tokens=SPECIALS,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(TEXTS, trainer)
    return tokenizer


def save_tokenizer(folder, template=TEMPLATE):
    trained().save(str(folder / "tokenizer.json"))
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": "<|im_end|>",
        "chat_template": template,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def add_tokenizer(writer, template=TEMPLATE, tokenizer=None, pre="smollm"):
    """To a `gguf.GGUFWriter`."""
    saved = json.loads((tokenizer or trained()).to_str())
    added = {each["content"]: each for each in saved["added_tokens"]}
    ids = saved["model"]["vocab"] | {text: each["id"] for text, each in added.items()}
    tokens = sorted(ids, key=ids.get)
    kinds = {text: "CONTROL" if each["special"] else "USER_DEFINED" for text, each in added.items()}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre)
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType[kinds.get(token, "NORMAL")] for token in tokens])
    writer.add_token_merges([" ".join(pair) for pair in saved["model"]["merges"]])
    writer.add_eos_token_id(ids["<|im_end|>"])
    if template:
        writer.add_chat_template(template)
