"""The five real agents, in a home where each has been set up, against the scripted model."""

import json
import subprocess
import sys
from pathlib import Path

from tests.support.mock_model import PORT
from tests.support.needs import TOOLS, need, need_program

KINDS = ("claude", "codex", "opencode", "pi", "gemini")
URL = f"http://127.0.0.1:{PORT}"
ANTHROPIC_KEY = "sk-ant-api03-made-up-key-for-the-mock-0123456789"
VARIABLES = {
    "ANTHROPIC_API_KEY": ANTHROPIC_KEY,
    "ANTHROPIC_BASE_URL": URL,
    "OPENAI_API_KEY": "sk-made-up",
    "GEMINI_API_KEY": "made-up",
    "GOOGLE_GEMINI_BASE_URL": URL,
    "PI_TELEMETRY": "0",
} | dict.fromkeys(
    (
        *("CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "DISABLE_TELEMETRY", "DO_NOT_TRACK"),
        *("DISABLE_AUTOUPDATER", "DISABLE_ERROR_REPORTING", "OPENCODE_DISABLE_AUTOUPDATE"),
        *("OPENCODE_DISABLE_MODELS_FETCH", "OPENCODE_DISABLE_LSP_DOWNLOAD"),
        *("OPENCODE_DISABLE_DEFAULT_PLUGINS", "PI_OFFLINE", "PI_SKIP_VERSION_CHECK"),
    ),
    "1",
)
# Pi has no permission prompt of its own. This is how its users add one.
_PI_GATE = """\
export default function (pi) {
  pi.on("tool_call", async (event, ctx) => {
    if (event.toolName !== "bash" || !event.input.command.startsWith("touch")) return;
    const choice = await ctx.ui.select(`Allow ${event.input.command}?`, ["Yes", "No"]);
    if (choice !== "Yes") return { block: true, reason: "The user said no" };
  });
}
"""


def programs_path():
    """Where scripts/test has installed the agents, and the Node.js that they need."""
    agents = TOOLS / "agents/node_modules/.bin"
    need((agents / "claude").exists(), "the five agents, which scripts/test installs")
    need_program("unshare"), need_program("nsenter")
    return f"{agents}:{TOOLS / 'node/bin'}"


def settings(project):
    """By path in the home. Each agent trusts `project`, and asks before it runs `touch`."""
    allowed = ("git", "echo", "cat", "gatewayd", "sh", "sleep")
    return {
        ".claude.json": {
            "hasCompletedOnboarding": True,
            "theme": "dark",
            "numStartups": 5,
            "customApiKeyResponses": {"approved": [ANTHROPIC_KEY[-20:]], "rejected": []},
            "projects": {
                project: {"hasTrustDialogAccepted": True, "hasCompletedProjectOnboarding": True}
            },
        },
        ".claude/settings.json": {
            "permissions": {
                "defaultMode": "default",
                "disableAutoMode": "disable",
                "allow": [*(f"Bash({name}:*)" for name in allowed), "mcp__gatewayd"],
            }
        },
        ".codex/auth.json": {"auth_mode": "apikey", "OPENAI_API_KEY": "sk-made-up"},
        ".codex/config.toml": (
            f'check_for_update_on_startup = false\nopenai_base_url = "{URL}/v1"\n'
            "[analytics]\nenabled = false\n[feedback]\nenabled = false\n"
            "[features]\ndaemon_updates = false\nin_app_updates = false\n"
            f'[projects."{project}"]\ntrust_level = "trusted"\n'
        ),
        ".config/opencode/opencode.json": {
            "autoupdate": False,
            "share": "disabled",
            "model": "mock/m",
            "provider": {
                "mock": {
                    "npm": "@ai-sdk/openai-compatible",
                    "options": {"baseURL": f"{URL}/v1", "apiKey": "{env:OPENAI_API_KEY}"},
                    "models": {"m": {"name": "m"}},
                }
            },
            "permission": {"bash": {"*": "allow", "touch *": "ask"}},
        },
        ".pi/agent/models.json": {
            "providers": {
                "mock": {
                    "baseUrl": f"{URL}/v1",
                    "api": "openai-completions",
                    "apiKey": "made-up",
                    "models": [{"id": "m"}, {"id": "m2"}],
                }
            }
        },
        ".pi/agent/settings.json": {
            "defaultProvider": "mock",
            "defaultModel": "m",
            "enableInstallTelemetry": False,
        },
        ".pi/agent/extensions/gate.ts": _PI_GATE,
        ".gemini/settings.json": {
            "security": {"auth": {"selectedType": "gemini-api-key"}},
            "general": {"enableAutoUpdate": False, "enableAutoUpdateNotification": False},
            "privacy": {"usageStatisticsEnabled": False},
            "model": {"name": "gemini-2.5-flash"},
        },
        ".gemini/policies/allowed.toml": (
            f'[[rule]]\ntoolName = "run_shell_command"\ncommandPrefix = {json.dumps(allowed)}\n'
            'decision = "allow"\npriority = 100\n'
            '[[rule]]\ntoolName = "*"\nmcpName = "gatewayd"\ndecision = "allow"\npriority = 100\n'
        ),
        ".gemini/trustedFolders.json": {project: "TRUST_FOLDER"},
    }


def set_up_home(home, project):
    for name, content in settings(str(project)).items():
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).write_text(content if isinstance(content, str) else json.dumps(content))


class Model:
    """The scripted model, alone in a network namespace that has only loopback."""

    def __init__(self, folder):
        self.folder = folder
        folder.mkdir()
        script = Path(__file__).with_name("mock_model.py")
        self._process = subprocess.Popen(
            ["unshare", "-Ucn", "--keep-caps", sys.executable, script, folder],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert self._process.stdout.readline() == b"serving\n"
        # What a command is prefixed with, to run beside it.
        self.beside = ["nsenter", "-U", "-n", "--preserve-credentials", f"-t{self._process.pid}"]

    def requests(self):
        """Those of turns, and not the ones that ask for a title."""
        file = self.folder / "requests.jsonl"
        lines = file.read_text().split("\n")[:-1] if file.exists() else []
        return [row for row in map(json.loads, lines) if row["tools"]]

    def release(self, name):
        (self.folder / name).touch()

    def close(self):
        self._process.communicate(timeout=20)
