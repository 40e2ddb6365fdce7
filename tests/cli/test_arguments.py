"""The command line's spellings, its mistakes, its help and its completion."""

import inspect
import subprocess

import pytest

from gateway.cli.arguments import UsageError, parse
from gateway.cli.commands import COMMANDS, load
from gateway.cli.help import describe
from tests.support.needs import need_program

TARGETS = {
    f"{name} {subcommand}".strip(): each
    for name, target, _ in COMMANDS.values()
    for subcommand, each in ({"": target} if isinstance(target, str) else target).items()
}


@pytest.mark.parametrize(
    ("command", "words", "positional", "options"),
    [
        ("status", ["--json=true"], [], {"json": True}),
        ("status", ["--json=No"], [], {}),
        ("run", ["--dry_run", "--", "a", "--", "--json"], ["a", "--", "--json"], {"dry_run": True}),
        ("run", ["--read", "a", "--read=b=c", "ls"], ["ls"], {"read": ("a", "b=c")}),
        ("run", ["--name", "", "--publish", "8000"], [], {"name": "", "publish": (8000,)}),
        ("memory search", ["a", "--limit", "3", "b"], ["a", "b"], {"limit": 3}),
        ("memory remember", ["-5"], ["-5"], {}),
        ("memory remember", ["--", "-x"], ["-x"], {}),
        ("why", ["a", "--json", "read", "p"], ["a", "read", "p"], {"json": True}),
        ("pane send", ["1", "--no-enter", "ls"], [1, "ls"], {"no_enter": True}),
        ("agent send", ["a", "--force"], ["a", "--force"], {}),
        ("agent send", ["a", "-help me", "--json"], ["a", "-help me"], {"json": True}),
        ("agent start", ["pi", "--prompt", "-"], ["pi"], {"prompt": "-"}),
        ("logs", ["-fn1"], [], {"follow": True, "lines": 1}),
    ],
)
def test_spellings(command, words, positional, options):
    assert parse(load(TARGETS[command]), words) == (positional, options)


@pytest.mark.parametrize(
    ("command", "words", "message"),
    [
        ("grant", "", "NAME is missing"),
        ("grant", "a b", "too many arguments: b"),
        ("grant", "a --profile", "--profile needs a value"),
        ("grant", "a --profile x --profile y", "--profile is given more than once"),
        ("grant", "a --prof=x", "there is no option --prof; did you mean `--profile`?"),
        ("grant", "a --json=maybe", "--json is true or false, and not 'maybe'"),
        ("pane run", "1 ls -l", "there is no option -l"),
        ("pane read", "one", "PANE is a whole number, and not 'one'"),
        ("why", "a eat", "OPERATION is one of read, write, connect, and not 'eat'"),
    ],
)
def test_mistakes(command, words, message):
    with pytest.raises(UsageError) as raised:
        parse(load(TARGETS[command]), words.split())
    assert str(raised.value) == message


def test_each_command_has_help_that_names_its_options():
    for command, target in TARGETS.items():
        text = describe(command.split(), target)
        assert text.startswith(f"usage: gatewayd {command}")
        for name, parameter in inspect.signature(load(target)).parameters.items():
            if parameter.kind is parameter.KEYWORD_ONLY:
                assert f"--{name.replace('_', '-')}" in text


def test_a_mistake_points_to_the_help_of_its_command(unstarted):
    assert unstarted.cli("agent", "wait", "--x", status=2).stderr.endswith(
        "Try `gatewayd agent wait --help`.\n"
    )
    assert "'x' is none of its commands: start" in unstarted.cli("agent", "x", status=2).stderr
    assert "did you mean `agent merge`?" in unstarted.cli("merge", status=2).stderr
    assert "did you mean `gatewayd diff`?" in unstarted.cli("agent", "diff", status=2).stderr
    assert unstarted.cli("help", "run").stdout == unstarted.cli("run", "-h").stdout
    assert "delegate" in unstarted.cli("agent").stdout


def test_fish_and_bash_complete_a_subcommands_option(unstarted):
    need_program("fish")
    need_program("zsh")
    bash = """
        COMP_WORDS=(gatewayd agent start --allow-d) COMP_CWORD=3
        $(complete -p gatewayd | grep -o '_[a-z_]*') 2>/dev/null; echo "${COMPREPLY[@]}"
    """
    for shell, asking in ("fish", "complete -C 'gatewayd agent start --allow-d'"), ("bash", bash):
        script = unstarted.cli("completion", shell).stdout + asking
        done = subprocess.run(
            [shell], input=script, env=unstarted.env, capture_output=True, text=True
        )
        assert done.stdout.split()[0] == "--allow-dirty", done.stderr
    script = unstarted.cli("completion", "zsh").stdout
    subprocess.run(["zsh", "-n"], input=script, text=True, check=True)
