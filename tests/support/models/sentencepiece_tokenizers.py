"""Tiny tokenizers with the decoders that SentencePiece models have after conversion to tokenizer.json."""

from tokenizers import Tokenizer as FastTokenizer
from tokenizers import decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from twostroke.common.api.text.tokenizer import Tokenizer

SPECIAL_TOKENS = ["<s>", "</s>", "<|im_start|>"]
PIECES = [
    *(f"<0x{byte:02X}>" for byte in range(256)),
    *SPECIAL_TOKENS,
    *"▁abcdefghijklmnopqrstuvwxyz",
    *("▁a", "▁▁", "b▁c", "▁ß", "\ufffd"),
]
_BYTE_FALLBACK = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
DECODERS = {
    "llama2": decoders.Sequence([*_BYTE_FALLBACK, decoders.Strip(" ", left=1)]),  # Mistral's too
    "gemma": decoders.Sequence(_BYTE_FALLBACK),
    "metaspace": decoders.Metaspace(),
}


def pretrained_sentencepiece(style="llama2", chat_template=None):
    fast = FastTokenizer(models.BPE({piece: i for i, piece in enumerate(PIECES)}, [], byte_fallback=True))
    fast.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    fast.decoder = DECODERS[style]
    fast.add_special_tokens(SPECIAL_TOKENS)
    return PreTrainedTokenizerFast(tokenizer_object=fast, chat_template=chat_template)


def sentencepiece_like(style="llama2", chat_template=None):
    return Tokenizer(pretrained_sentencepiece(style, chat_template))
