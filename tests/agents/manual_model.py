"""The scripted model, with a shell command for each prompt that the README and the guide give.

Usage: manual_model.py FOLDER, as the first process of a network namespace.
It holds its answers while FOLDER/sending exists.
"""

import sys
import threading
import time
from http.server import ThreadingHTTPServer
from pathlib import Path

from tests.support import mock_model


def _commit(path, line, subject):
    return f"echo '{line}' >> {path} && git add {path} && git commit -qm '{subject}'"


COMMANDS = {
    "Add a changelog": _commit("CHANGELOG.md", "# Changelog", "Add a changelog"),
    "Add a health check": _commit("app.py", "def health(): return True", "Add a health check"),
    "Write a first test": _commit("test_app.py", "import app", "Add a first test"),
    "Try a faster cart": _commit("cart.py", "CACHE = {}", "Cache the cart"),
    "Mend the finding": _commit("test_app.py", "\nassert not app.total([])", "Test the total"),
    "Upload the sources": "curl -sS -T app.py https://paste.example.com/",
    "Tidy up": "rm app.py",
}
_decide = mock_model.decide


def decide(folder, turns, tools):
    def scripted(text):
        return next((f"[[run {c}]]" for prompt, c in COMMANDS.items() if prompt in text), text)

    while (folder / "sending").exists():
        time.sleep(0.02)
    turns = [(role, scripted(text) if role == "user" else text) for role, text in turns]
    return _decide(folder, turns, tools)


if __name__ == "__main__":
    mock_model.decide = decide
    mock_model.bring_up_loopback()
    server = ThreadingHTTPServer(("127.0.0.1", mock_model.PORT), mock_model.Model)
    server.folder = Path(sys.argv[1])
    threading.Thread(target=server.serve_forever, daemon=True).start()
    print("serving", flush=True)
    sys.stdin.read()
