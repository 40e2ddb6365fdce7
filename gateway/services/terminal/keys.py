"""The bytes that xterm sends for each key.

tmux's own `send-keys` is not used: its keys would go to copy mode when a person is in that.
"""

from gateway.core.errors import invalid_params

_CURSOR = {"up": "A", "down": "B", "right": "C", "left": "D"}
_FUNCTION = {"f1": "P", "f2": "Q", "f3": "R", "f4": "S"}
_EDGE = {"home": "H", "end": "F"}
_NUMBERED = {"home": 1, "insert": 2, "delete": 3, "end": 4, "page_up": 5, "page_down": 6} | {
    f"f{key}": number for key, number in enumerate((15, 17, 18, 19, 20, 21, 23, 24), start=5)
}
_PLAIN = {"escape": "\x1b", "enter": "\r", "tab": "\t", "backspace": "\x7f"}
NAMES = (*_PLAIN, *_CURSOR, *_FUNCTION, *_NUMBERED, *"abcdefghijklmnopqrstuvwxyz")


def encode_key(key: str, *, shift: bool, alt: bool, control: bool, application: bool) -> bytes:
    """The bytes of one key. `application` says that the program wants application cursor keys."""
    modifier = 1 + shift + 2 * alt + 4 * control
    if modifier > 1 and (final := (_CURSOR | _FUNCTION | _EDGE).get(key)):
        text = f"\x1b[1;{modifier}{final}"
    elif key in _CURSOR:
        text = ("\x1bO" if application else "\x1b[") + _CURSOR[key]
    elif key in _FUNCTION:
        text = "\x1bO" + _FUNCTION[key]
    elif key in _NUMBERED:
        text = f"\x1b[{_NUMBERED[key]}" + (f";{modifier}~" if modifier > 1 else "~")
    else:
        text = ("\x1b" if alt else "") + _character(key, shift=shift, control=control)
    return text.encode()


def _character(key: str, *, shift: bool, control: bool) -> str:
    if key == "tab" and shift:
        return "\x1b[Z"
    if key == "backspace" and control:
        return "\b"
    if key in _PLAIN:
        return _PLAIN[key]
    if not control:
        raise invalid_params("a letter needs `control`; type text with a prompt")
    return chr(ord(key) & 0x1F)
