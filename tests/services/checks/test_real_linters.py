"""ESLint, Biome, semgrep and Bandit, each enrolled with an empty table."""

import shutil
import subprocess

import pytest

from tests.services.checks.test_linters import write
from tests.support.clients import Refusal
from tests.support.needs import need_installed

ESLINT_SETTINGS = """
import js from "@eslint/js";
import typescript from "typescript-eslint";
export default [
  { ignores: ["generated/**"] },
  js.configs.recommended,
  {
    files: ["**/*.ts"],
    languageOptions: { parser: typescript.parser, parserOptions: { projectService: true } },
    plugins: { typescript: typescript.plugin },
    rules: { "typescript/no-floating-promises": "error" },
  },
];
"""
SEMGREP_RULES = """
rules:
  - {id: no-eval, pattern: eval(...), message: Do not eval, languages: [python], severity: WARNING}
"""


def commit(daemon, files):
    write(daemon.workspace, files)
    daemon.git("add", ".")
    daemon.git("commit", "-qm", "more")


def enrol(daemon, table):
    daemon.configure(f"[providers.ruff]\nenabled = false\n{table}")
    return daemon.start()


def install_from_npm(daemon, folder=""):
    modules, node = need_installed("linters/node_modules"), need_installed("node/bin")
    (daemon.workspace / folder).mkdir(exist_ok=True)
    target = daemon.workspace / folder / "node_modules"
    if subprocess.run(["cp", "-al", modules, target], capture_output=True).returncode:
        shutil.rmtree(target, ignore_errors=True)  # It lies on another file system.
        shutil.copytree(modules, target, symlinks=True)
    write(daemon.workspace, {".gitignore": "node_modules\n"})
    daemon.env["PATH"] = f"{node}:{daemon.env['PATH']}"


def outcome(daemon):
    """The decision, each finding's place and rule, and the verdict."""
    verdict = daemon.cli_json("check", status=None)
    places = [
        (found["location"]["path"], found["location"]["range"]["start"]["line"] + 1, found["code"])
        for found in (finding["diagnostic"] for finding in verdict["findings"])
    ]
    return verdict["decision"], sorted(places), verdict


def assert_broken(daemon, words):
    decision, places, verdict = outcome(daemon)
    assert (decision, places, verdict["checked"]) == ("indeterminate", [], {})
    assert words in verdict["coverage"]["degraded"][0]["detail"]


def test_eslint_with_a_plugin_and_a_type_aware_rule(unstarted):
    install_from_npm(unstarted, "web")
    old = 'import { save } from "./store";\nsave();\n'
    files = {"eslint.config.mjs": ESLINT_SETTINGS, "tsconfig.json": "{}", "app.ts": old}
    files["store.ts"] = "export async function save() {}\n"
    commit(unstarted, {f"web/{path}": text for path, text in files.items()})
    daemon = enrol(unstarted, "[providers.eslint]\n[profiles.gated]\ngate_writes = true")

    unseen = {"elsewhere.js": "nope();\n", "web/generated/made.js": "nope();\n"}
    write(daemon.workspace, {"web/app.ts": "// moved\n\n" + old} | unseen)
    decision, places, verdict = outcome(daemon)
    assert (decision, places, verdict["checked"]) == ("allow", [], {"eslint": ["web/app.ts"]})
    assert (verdict["unchecked"], verdict["coverage"]["exhaustive"]) == (sorted(unseen), False)

    # Only the file that has not changed says that `save` gives a promise.
    write(daemon.workspace, {"web/app.ts": old + "if (save) save();\n", "web/a.js": "let = ;\n"})
    assert outcome(daemon)[:2] == (
        "deny",
        [
            ("web/a.js", 1, "eslint/parse-error"),
            ("web/app.ts", 3, "eslint/typescript/no-floating-promises"),
        ],
    )
    with pytest.raises(Refusal, match="check_denied"):
        daemon.pi(daemon.grant(profile="gated")).call("write", path="web/b.js", content="nope();")
    narrow = daemon.pi(daemon.grant("narrow", profile="gated", read=["web/*.*"]))
    with pytest.raises(Refusal, match="check_indeterminate"):  # It may not read node_modules.
        narrow.call("write", path="web/b.js", content="export const b = 1;")

    commit(daemon, {"web/eslint.config.mjs": 'import "not-installed";'})
    write(daemon.workspace, {"web/app.ts": old})
    assert_broken(daemon, "not-installed")


def test_eslint_through_its_sarif_formatter(unstarted):
    install_from_npm(unstarted)
    commit(unstarted, {"eslint.config.mjs": 'export default [{ rules: { "no-undef": 2 } }];'})
    table = """
        [providers.wrapped]
        sarif = ["node_modules/.bin/eslint", "-f", "@microsoft/eslint-formatter-sarif"]
        files = ["**/*.js"]
        settings_files = ["eslint.config.mjs"]
        dependencies = ["node_modules"]
    """
    write(unstarted.workspace, {"a.js": "\nexport const = ;\n", "b c%.js": "nope();\n"})
    assert outcome(enrol(unstarted, table))[:2] == (
        "deny",
        [("a.js", 2, "wrapped/parse-error"), ("b c%.js", 1, "wrapped/no-undef")],
    )


def test_biome(unstarted):
    install_from_npm(unstarted)
    settings = '{"files": {"includes": ["**", "!generated"], "maxSize": 2000}}'
    commit(unstarted, {"biome.json": settings, "app.js": "debugger;\n"})
    daemon = enrol(unstarted, "[providers.biome]")
    write(daemon.workspace, {"app.js": "\n\ndebugger;\n", "generated/made.js": "debugger;\n"})
    decision, places, verdict = outcome(daemon)
    assert (decision, places, verdict["checked"]) == ("allow", [], {"biome": ["app.js"]})
    assert verdict["unchecked"] == ["generated/made.js"]
    assert daemon.doctor(status=None)["provider biome"]["result"] == "ok"

    write(daemon.workspace, {"src/a%20b.js": "debugger;\n", "broken.js": "let = ;\n"})
    decision, places, _ = outcome(daemon)
    assert (decision, places[-1]) == (
        "deny",
        ("src/a%20b.js", 1, "biome/lint/suspicious/noDebugger"),
    )
    assert ("broken.js", 1, "biome/parse") in places

    write(daemon.workspace, {"large.js": "debugger;\n" * 500})
    assert_broken(daemon, "large.js")
    commit(daemon, {"biome.json": '{"lintr": {}}'})
    write(daemon.workspace, {"app.js": "\n"})
    assert_broken(daemon, "lintr")
    trial = daemon.doctor(status=1)["provider biome"]
    assert (trial["result"], "lintr" in trial["detail"]) == ("failed", True)


@pytest.mark.timeout(300)
def test_semgrep(unstarted):
    unstarted.env["PATH"] += f":{need_installed('semgrep/bin')}"
    files = {".semgrep/rules.yml": SEMGREP_RULES, ".semgrepignore": "vendor/\n"}
    commit(unstarted, files | {"app.py": "eval('old')\n"})
    daemon = enrol(unstarted, "[checks]\ngate_seconds = 80\n[providers.semgrep]")
    write(daemon.workspace, {"app.py": "\n\neval('old')\n", "vendor/lib.py": "eval('theirs')\n"})
    decision, places, verdict = outcome(daemon)
    assert (decision, places, verdict["checked"]) == ("allow", [], {"semgrep": ["app.py"]})
    assert verdict["unchecked"] == ["vendor/lib.py"]

    daemon.git("checkout", "-q", "app.py")
    write(daemon.workspace, {"new.py": "\neval('new')\n", "torn.py": "def (((:\n eval(]\n"})
    decision, places, _ = outcome(daemon)
    assert (decision, places[0]) == ("deny", ("new.py", 2, "semgrep/no-eval"))
    assert {(path, code) for path, _, code in places[1:]} == {("torn.py", "semgrep/parse-error")}

    commit(daemon, {".semgrep/rules.yml": SEMGREP_RULES.replace("pattern:", "patern:")})
    write(daemon.workspace, {"app.py": "x = 1\n"})
    assert_broken(daemon, "patern")


def test_bandit(unstarted):
    old = "eval(input())\n"
    commit(unstarted, {".bandit": "[bandit]\nskips = B102\nexclude = ./tests\n", "app.py": old})
    daemon = enrol(unstarted, "[providers.bandit]")
    write(daemon.workspace, {"app.py": "exec('skipped')\n" + old, "tests/test_app.py": old})
    decision, places, verdict = outcome(daemon)
    assert (decision, places, verdict["checked"]) == ("allow", [], {"bandit": ["app.py"]})

    write(daemon.workspace, {"new.py": old, "torn.py": old + "def (\n"})
    expected = [("new.py", 1, "bandit/B307"), ("torn.py", 1, "bandit/parse-error")]
    assert outcome(daemon)[:2] == ("deny", expected)

    commit(daemon, {"bandit.yaml": "skips: [\n"})
    write(daemon.workspace, {"app.py": "x = 1\n"})
    assert_broken(daemon, "bandit.yaml")


def test_a_linter_matters_only_where_it_has_files_and_doctor_suggests_one(unstarted):
    commit(unstarted, {"biome.json": "{}", "web/eslint.config.js": "", "README": ""})
    mounts = f'mounts = ["{unstarted.workspace}/web", "/nowhere"]'
    daemon = enrol(unstarted, f"[providers.biome]\n{mounts}")
    write(daemon.workspace, {"README": "words"})
    done = daemon.cli("check")
    assert (done.stdout, done.stderr) == ("allow\n", "nothing checked README\n")
    write(daemon.workspace, {"app.js": ""})
    assert_broken(daemon, "biome is neither on the daemon's PATH nor")

    warnings = daemon.cli("config", "check").stderr.splitlines()
    assert ["`dependencies`" in warnings[0], "does not exist" in warnings[1]] == [True, True]
    found = daemon.doctor(status=1)
    assert found["provider mounts"]["result"] == "note"
    assert "[providers.eslint]" in found["linter"]["fix"]


def test_settings_that_others_name_are_the_old_ones_too(unstarted):
    install_from_npm(unstarted)
    files = {"biome.json": '{"extends": ["./conf/base.jsonc"]}', "conf/base.jsonc": "{}"}
    files |= {".bandit": "[bandit]\nconfigfile = conf/b.yaml\n", "conf/b.yaml": "skips: [B102]\n"}
    write(unstarted.workspace, {"test/data/node_modules/x/index.js": ""})
    unstarted.git("add", "-f", "test")
    commit(unstarted, files)
    daemon = enrol(unstarted, "[providers.biome]\n[providers.bandit]")
    files = {"conf/base.jsonc": '{"linter": {"enabled": false}}', "conf/b.yaml": "skips: [B307]\n"}
    write(daemon.workspace, files | {"a.js": "debugger;\n", "a.py": "exec('')\neval(input())\n"})
    expected = [("a.js", 1, "biome/lint/suspicious/noDebugger"), ("a.py", 2, "bandit/B307")]
    assert outcome(daemon)[:2] == ("deny", expected)


def test_a_secret_that_appears_among_dependencies_is_hidden_from_a_warm_provider(unstarted):
    write(unstarted.workspace, {"deps/lint.sh": "cat deps/.env >&2; exit 2", "a.c": ""})
    table = (
        '[providers.x]\nsarif = ["sh", "deps/lint.sh"]\nfiles = ["*.c"]\ndependencies = ["deps"]'
    )
    daemon = enrol(unstarted, table)
    assert_broken(daemon, "No such file")
    write(daemon.workspace, {"deps/.env": "A=canary"})
    assert "canary" not in daemon.cli("check", status=3).stdout
