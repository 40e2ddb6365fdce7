"""The extension that gives Gemini CLI gatewayd's hooks and tools.

It has no option for either, and takes a system settings file only from root. So the extension goes
into its private folder in a sandbox. Without a sandbox there is no such place.
"""

import msgspec

import gateway
from gateway.system import nofollow
from gateway.system.agent_commands import HOOK_SECONDS, TOOL_SECONDS, hook_line, mcp_server
from gateway.system.paths import Paths

# Not SessionEnd, which also comes when it restarts itself, as after its trust screen.
_EVENTS = "SessionStart", "BeforeAgent", "AfterAgent", "BeforeTool", "AfterTool", "Notification"


def install(paths: Paths, private_folder: str) -> None:
    hook = {"name": "gatewayd", "type": "command", "command": hook_line(paths, "gemini")}
    run = [{"hooks": [hook | {"timeout": HOOK_SECONDS * 1000}]}]
    manifest: dict[str, object] = {"name": "gatewayd", "version": gateway.__version__}
    if server := mcp_server(paths):
        manifest["mcpServers"] = {"gatewayd": server | {"timeout": TOOL_SECONDS * 1000}}
    extension = f"{private_folder}/extensions/gatewayd"
    for folder in (f"{private_folder}/extensions", extension, f"{extension}/hooks"):
        nofollow.make_folder(folder)
    nofollow.write(f"{extension}/gemini-extension.json", msgspec.json.encode(manifest))
    hooks = {"hooks": dict.fromkeys(_EVENTS, run)}
    nofollow.write(f"{extension}/hooks/hooks.json", msgspec.json.encode(hooks))
