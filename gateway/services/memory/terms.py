"""Turning text into the terms that FTS5 indexes and searches for.

FTS5's own tokenizer then stems them and folds case and accents. Changing what is indexed needs a
migration of the stores.
"""

import re
import unicodedata

MAX_QUERY_TERMS = 128
# Scripts without spaces between words: Thai, Lao, Khmer, kana, Han, and Hangul for its suffixes.
_UNSPACED = (
    "\u0e00-\u0eff\u1780-\u17ff\u3005\u3041-\u30fa\u30fc-\u30ff\u3400-\u9fff\uac00-\ud7af"
    "\U00020000-\U0003134f"
)
_INDIC_MARKS = "\u0900-\u0963\u0966-\u0dff"
_WORD = re.compile(f"([{_UNSPACED}]+)|((?:[^\\W{_UNSPACED}]|[{_INDIC_MARKS}])+)")
_WORD_BREAK = re.compile(r"_+|(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})")
_STOP_WORDS = frozenset(
    """a about an and are as at be been but by can could did do does for from had has have he her
    hers him his how i if in into is it its me my of on or our s she should so t than that the their
    them then there these they this those to us was we were what when where which who whom why will
    with would you your""".split()  # noqa: SIM905
)


def _terms(text: str, *, query: bool) -> list[str]:
    terms: list[str] = []
    for unspaced, word in _WORD.findall(unicodedata.normalize("NFKC", text)):
        if unspaced:
            terms += [unspaced[i : i + 2] for i in range(len(unspaced) - 1)]
            if not query or len(unspaced) == 1:
                terms += unspaced
        else:
            # `parse_frame` and `parseFrame` both give parse, frame and parseframe.
            parts = [part for part in _WORD_BREAK.split(word) if part]
            terms += [*parts, "".join(parts)] if len(parts) > 1 else parts
    # FTS5 knows only the cases of Unicode 6.1, which lack Georgian's, Cherokee's and Adlam's.
    return [term.lower() for term in terms]


def index_text(text: str) -> str:
    return " ".join(_terms(text, query=False))


def query_terms(text: str) -> list[str]:
    terms = list(dict.fromkeys(_terms(text, query=True)))
    return ([term for term in terms if term not in _STOP_WORDS] or terms)[:MAX_QUERY_TERMS]


def match_expression(text: str) -> str | None:
    """An FTS5 query for any term. Terms are quoted and hold no quote, so none is ever syntax."""
    return " OR ".join(f'"{term}"' for term in query_terms(text)) or None
