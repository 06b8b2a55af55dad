"""Decide which encoding a text file has."""

import codecs
import re
from dataclasses import dataclass

import chardet

from hpo.errors import InputError

# What programs save tables in. Among all the encodings that it knows, the detector finds many near ties.
_CANDIDATES = (
    "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32",
    "cp1250", "cp1251", "cp1252", "cp1253", "cp1254", "cp1255", "cp1256", "cp1257", "cp1258", "cp874",
    "gb18030", "big5hkscs", "cp932", "cp949", "euc-jp", "koi8-r", "cp850", "mac-roman",
)  # fmt: skip
_COMMONEST = "cp1252"  # needs only to be the detector's first choice
_CLEAR_LEAD = 4  # any other must have this many times the confidence of each one that reads the text differently
_ACCENTED_WORD = re.compile(rb"(?<![@-\xff])[@-\x7f]*[\x80-\xff][@-\xff]*")


@dataclass(frozen=True)
class Encoding:
    """The encoding that a text file is read with."""

    name: str
    notice: str | None = None  # says what was assumed, if the file did not settle it


def is_unicode(encoding: str) -> bool:
    """Return whether this is one of the UTF encodings."""
    return encoding.startswith("utf")


def find_encoding(sample: bytes, where: str, usual: str | None) -> Encoding:
    """Name the encoding of a file that starts with `sample`, or raise if that cannot be told.

    `usual` is training's encoding. It is taken for any file that is not Unicode.
    """
    wide = b"\0" in sample  # UTF-16 or UTF-32
    if not wide and _is_utf_8(sample):
        return Encoding("utf-8")
    if not wide and usual:
        return Encoding(usual, f"{where} is not Unicode. It was read as {usual}, like the training table.")

    # A table is mostly digits and repeats, which would drown the few words that tell encodings apart.
    words = list(dict.fromkeys(_ACCENTED_WORD.findall(sample)))
    evidence = sample if wide else b" ".join(words)
    guesses = chardet.detect_all(evidence, ignore_threshold=True, include_encodings=_CANDIDATES, compat_names=False)
    best = guesses[0]
    name = best["encoding"]
    if name is None:
        raise InputError(f"{where} does not look like text. If it is, state its encoding with --encoding.")
    if is_unicode(name) or not words:
        return Encoding(name)

    if name != _COMMONEST:
        close_guesses = [guess for guess in guesses if guess["confidence"] * _CLEAR_LEAD > best["confidence"]]
        rivals = [str(guess["encoding"]) for guess in close_guesses]
        _refuse_doubt(where, words, name, rivals)
    reading = f"It was read as {name}, giving {_read(words[0], name)!r:.40}"
    return Encoding(name, f"{where} is not Unicode. {reading}. If that is wrong, give --encoding.")


def _refuse_doubt(where: str, words: list[bytes], name: str, rivals: list[str]) -> None:
    """Raise if a rival encoding reads some word differently, and show the readings."""
    for word in words:
        if any(_read(word, rival) != _read(word, name) for rival in rivals):
            readings: dict[str, str] = {}
            for encoding in (name, _COMMONEST, *rivals[:3]):
                readings.setdefault(_read(word, encoding), encoding)
            listed = " or ".join(f"{reading!r:.40} ({encoding})" for reading, encoding in readings.items())
            raise InputError(
                f"{where} is not Unicode, and its encoding is unclear: it may say {listed}. State it with --encoding."
            )


def _read(word: bytes, encoding: str) -> str:
    return word.decode(encoding, "replace")


def _is_utf_8(sample: bytes) -> bool:
    try:
        codecs.getincrementaldecoder("utf-8")().decode(sample)  # the sample may end inside a character
    except UnicodeDecodeError:
        return False
    return True
