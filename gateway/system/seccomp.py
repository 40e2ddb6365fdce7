"""The seccomp filter of every sandbox.

A sandbox shares its terminal with the shell outside, because a session of its own would break
Ctrl-C, Ctrl-Z and resizing. So the calls that type into a terminal are refused. So is the kernel's
key ring, which no namespace separates.
"""

import errno
import os
import struct
from typing import NamedTuple

from gateway.system.errors import HostError

_LOAD, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x15, 0x06
_ALLOW, _KILL, _REFUSE = 0x7FFF0000, 0x80000000, 0x00050000 | errno.EPERM
# Offsets in `struct seccomp_data`. The kernel reads only the low half of an ioctl's request.
_NUMBER, _ARCHITECTURE, _REQUEST = 0, 4, 24
_TIOCSTI, _TIOCLINUX = 0x5412, 0x541C
_X32 = 0x40000000


class _Abi(NamedTuple):
    architecture: int
    ioctl: tuple[int, ...]
    key_ring: tuple[int, ...]


_ABIS = {
    "x86_64": (
        _Abi(
            0xC000003E, (16, _X32 + 16, _X32 + 514), (248, 249, 250, *range(_X32 + 248, _X32 + 251))
        ),
        _Abi(0x40000003, (54,), (286, 287, 288)),
    ),
    "aarch64": (
        _Abi(0xC00000B7, (29,), (217, 218, 219)),
        _Abi(0x40000028, (54,), (309, 310, 311)),
    ),
}


def _step(code: int, value: int, skip_if_false: int = 0) -> bytes:
    return struct.pack("HBBI", code, 0, skip_if_false, value)


def _when(value: int, steps: list[bytes]) -> list[bytes]:
    return [_step(_JUMP_IF_EQUAL, value, len(steps)), *steps]


def program() -> bytes:
    machine = os.uname().machine
    if machine not in _ABIS:
        raise HostError("sandbox_unavailable", f"there is no sandbox for {machine} processors")
    allow, refuse = [_step(_RETURN, _ALLOW)], [_step(_RETURN, _REFUSE)]
    ioctl = [_step(_LOAD, _REQUEST), *_when(_TIOCSTI, refuse), *_when(_TIOCLINUX, refuse), *allow]
    steps = [_step(_LOAD, _ARCHITECTURE)]
    for abi in _ABIS[machine]:
        rules = [step for number in abi.ioctl for step in _when(number, ioctl)]
        rules += [step for number in abi.key_ring for step in _when(number, refuse)]
        steps += _when(abi.architecture, [_step(_LOAD, _NUMBER), *rules, *allow])
    return b"".join([*steps, _step(_RETURN, _KILL)])
