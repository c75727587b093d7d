"""Settings as they may be shown to others: with no secret, and no path on this machine."""

import re
from typing import Any

MASK = "***"
PASSWORD_NAME = re.compile(r"secret|passw(or)?d|passphrase|credential|(?<![a-z])(pwd|pin)(?![a-z])")
KEY_NAME = re.compile(r"key$|tokens?$|api_?keys$|auth(?!or$)|cookie|bearer|key_?id$|(?<![a-z])dsn$")
ADDRESS_LOGIN = re.compile(r"(?<=://)[^/@\s]+(?=@)")
ADDRESS_SECRET = re.compile(r"(?i)([?&][\w-]*(?:key|token|secret|password|sig\w*)=)[^&\s]+")
TEXT_ARGUMENT = re.compile(r"""(\w+)(["']?\s*[=:]\s*)("[^"]*"|'[^']*')""")  # as a wrapper has them
HOME_FOLDER = re.compile(r"""(?<![\w.:/~])(/root|/(home|Users)/[^/\s"']+)(?![\w.-])""")
FOLDERS_FROM_ROOT = re.compile(r"""(?:(?<=file://)|(?<![\w.:/~]))(/[^/\s"']+)+(?=/)""")


def is_secret(name: object, value: Any) -> bool:
    """By its name. A number or a switch under a name like `has_key` is a setting."""
    spelled = str(name).lower().replace("-", "_")
    if value is None or isinstance(value, bool):
        return False
    if PASSWORD_NAME.search(spelled):
        return True
    return bool(KEY_NAME.search(spelled)) and not isinstance(value, int | float)


def mask_argument(match: re.Match) -> str:
    name, sign, value = match.groups()
    return f"{name}{sign}{MASK!r}" if is_secret(name, value) else match[0]


def shareable_text(text: str) -> str:
    text = TEXT_ARGUMENT.sub(mask_argument, text)
    text = ADDRESS_LOGIN.sub(MASK, text)
    text = ADDRESS_SECRET.sub(rf"\1{MASK}", text)
    if HOME_FOLDER.fullmatch(text.rstrip("/")):
        return "~"
    return FOLDERS_FROM_ROOT.sub("...", HOME_FOLDER.sub("/~", text))


def shareable(value: Any) -> Any:
    """The same, with secrets masked and each absolute path cut down to its last name."""
    if isinstance(value, dict):
        return {
            name: MASK if is_secret(name, part) else shareable(part) for name, part in value.items()
        }
    if isinstance(value, list | tuple):
        return [shareable(part) for part in value]
    return shareable_text(value) if isinstance(value, str) else value
