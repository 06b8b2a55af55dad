"""Hide passwords in text that is shown or logged.

A mistyped URI is the likeliest to be shown, so a password is taken to hold any character, spaces and `@` included.
Where its end is in doubt, too much is hidden rather than too little.
"""

import re

_HIDDEN = "***"

# `password=...` in a query or a libpq connection string.
_SETTING = re.compile(
    r"""
    (?P<before> password \s* = \s* )
    (?: ' (?: \\. | [^'\\\n] )* ' (?! \w )            # quoted,
      | .+? (?= [&\s] \w+ = | :\s | ['"]\.$ | $ )     # or up to the next setting or the end of the clause
    )
    """,
    re.IGNORECASE | re.MULTILINE | re.VERBOSE,
)

# `user:password@`, after a scheme or with none.
_USER_INFO = re.compile(
    r"""
    (?P<before>
        (?<= // ) [^\s:/\[]* :                        # after a scheme, any user;
      | (?<! [^\s'"=(/] )                             # with none, at the start of a word,
        (?: [^\W\d] [\w.%+@-]* )? : (?! // | \s )     # a user that could be a role's name
    )
    (?! \d+ (?: / [^\s@]* )? [:'",] \s )              # not a port, with the URI's end after it
    (?P<password>
        (?: (?! \s \S* :// ) [^@\n] )*                # to the first @, unless another URI starts before it,
        (?: @ (?: (?! :\s | \s \S* :// ) . )* )?      # and on to the last @ of the clause
    )
    @
    """,
    re.VERBOSE,
)


def redact(text: str) -> str:
    """Return `text` without the passwords of any URIs or connection strings in it."""
    text = _SETTING.sub(rf"\g<before>{_HIDDEN}", text)
    if "@" not in text:
        return text
    passwords = [match["password"] for match in _USER_INFO.finditer(text)]
    text = _USER_INFO.sub(rf"\g<before>{_HIDDEN}@", text)
    for password in passwords:
        # A driver takes what follows a password's first @ for the host, and names that host in its error.
        mistaken_for_host = password.partition("@")[2]
        if mistaken_for_host:
            text = text.replace(f"{mistaken_for_host}@", f"{_HIDDEN}@")
    return text
