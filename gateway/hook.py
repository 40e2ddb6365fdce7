"""The script that agents' hooks run: `gatewayd-hook KIND [JSON]`, or with the JSON on stdin.

It runs on every tool call, so it imports only built-in modules. Whatever goes wrong, it exits 0
and prints nothing: a hook must never break its agent.
"""

import _socket
import binascii
import posix
import sys

MAX_PAYLOAD_BYTES = 8 << 20
MAX_MISSED_BYTES = 1 << 20
SECONDS = 3


def missed_name(pane: int) -> str:
    return f".gatewayd-missed-hook-{pane}"


def leave_for_next_daemon(pane: int, payload: bytes) -> None:
    """Save an event that no daemon took, for the next daemon to read.

    It goes in the grant's folder or, where a sandbox has that read-only, in the sandbox's own /tmp.
    """
    folder = posix.environ[b"GATEWAYD_GRANT_DIR"]
    if posix.statvfs(folder).f_flag & posix.ST_RDONLY:
        folder = b"/tmp"
    path = b"%s/%s" % (folder, missed_name(pane).encode())
    staged = b"%s.%d" % (path, posix.getpid())
    with open(staged, "wb") as file:
        file.write(payload)
    posix.rename(staged, path)


def main() -> None:
    kind = sys.argv[1]
    pane = int(posix.environ.get(b"PEBREL_PANE_ID", 0))  # It is not set under `gatewayd run`.
    if len(sys.argv) == 3:
        payload = sys.argv[2].encode(errors="replace")
    else:
        payload = sys.stdin.buffer.read(MAX_PAYLOAD_BYTES)
    kind_text, payload_text = (
        binascii.b2a_base64(b, newline=False) for b in (kind.encode(), payload)
    )
    daemon = _socket.socket(_socket.AF_UNIX)
    daemon.settimeout(SECONDS)
    try:
        daemon.connect(posix.environ[b"GATEWAYD_CONTROL_SOCKET"])
    except OSError:
        leave_for_next_daemon(pane, payload)
        return
    daemon.sendall(
        b'{"jsonrpc":"2.0","id":1,"method":"hook","params":{"pane_id":%d,"kind":"%s","payload":"%s"}}\n'
        % (pane, kind_text, payload_text)
    )
    reply = b""
    while not reply.endswith(b"\n") and (data := daemon.recv(65536)):
        reply += data
    if not reply:  # The daemon was stopping.
        leave_for_next_daemon(pane, payload)
    sys.stdout.buffer.write(
        binascii.a2b_base64(reply.partition(b'"result":"')[2].partition(b'"')[0])
    )


if __name__ == "__main__":
    try:  # noqa: SIM105  Importing contextlib would cost more than all the rest.
        main()
    except Exception:
        pass
