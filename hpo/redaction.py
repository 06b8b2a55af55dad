"""Hide passwords in text that is shown or logged."""

import re


def redact(text: str) -> str:
    """`text` without the passwords in any URLs."""
    return re.sub(r"(?i)(password=)[^&\s]+", r"\1***", re.sub(r"(://[^:/@\s]*:)\S*@", r"\1***@", text))
