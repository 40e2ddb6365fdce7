"""Plays any kind of agent: it finds its hook as the real one would, and replays its payloads.

Each line that it reads is a turn. `sh COMMAND` runs that, `show TEXT` prints it and stays in the
turn, `hook JSON` sends that payload, and `exit` exits.
"""

import json
import os
import subprocess
import sys

KIND, ARGS = os.path.basename(sys.argv[0]), sys.argv[1:]
RESUMED = [word.removeprefix("--resume=") for word in ARGS if "session-1" in word]
SESSION = RESUMED[0] if RESUMED else f"{KIND}-session-1"
HOOK = [os.environ["PEBREL_HOOK_EXE"], KIND]
if "--settings" in ARGS:
    with open(ARGS[ARGS.index("--settings") + 1]) as file:
        HOOK = ["/bin/sh", "-c", json.load(file)["hooks"]["Stop"][0]["hooks"][0]["command"]]


def send(payload):
    subprocess.run(HOOK, input=json.dumps({"session_id": SESSION} | payload), text=True, check=True)


def report(native, extension, message=None):
    if KIND in ("claude", "gemini", "kimi"):
        send({"hook_event_name": native, "last_assistant_message": message})
    elif KIND in ("pi", "opencode", "omp"):
        send({"kind": extension, "message": message})
    elif KIND == "codex" and native == "Stop":
        (notify,) = [word for word in ARGS if word.startswith("notify=")]
        turn = {
            "type": "agent-turn-complete",
            "thread-id": SESSION,
            "last-assistant-message": message,
        }
        subprocess.run([*json.loads(notify.removeprefix("notify=")), json.dumps(turn)], check=True)


print("arguments:", *ARGS, flush=True)
report("SessionStart", "session-start")
print("\x1b[?2004h› " if KIND == "codex" else "\x1b[?2004hready", flush=True)
for line in sys.stdin:
    verb, _, rest = line.rstrip("\n").partition(" ")
    if verb == "exit":
        break
    if verb == "hook":
        send(json.loads(rest))
        continue
    report("UserPromptSubmit", "prompt")
    if verb == "show":
        print("\x1b[2J\x1b[H" + rest.replace("|", "\n"), flush=True)
        continue
    if verb == "sh":
        subprocess.run(rest, shell=True)
    print("heard:", line, end="", flush=True)
    report("Stop", "done", f'did {verb}\n"quoted"')
