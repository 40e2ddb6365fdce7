"""The changes that could run on the host later, with no sandbox and no one starting them."""

from collections.abc import Iterable

from gateway.core.globs import compiled
from gateway.core.policy import PathPolicy
from gateway.core.text import readable
from gateway.services.history.views import Noted

GITLINK = "a gitlink: Git enters that repository, and obeys its config"
NESTED_REPOSITORY = "a nested repository, whose config and hooks Git obeys in there"
NEW_REPOSITORY = "a new repository, whose config and hooks your Git obeys"
_RISKS = {
    "a Git hook, or what installs one": (
        ".githooks/** .husky/** .pre-commit-config.yaml {,.}lefthook*.{yml,yaml,toml,json}"
        " .lintstagedrc* lint-staged.config.* .overcommit.yml"
    ),
    "Git's settings for the tree": ".gitattributes .gitmodules .lfsconfig .worktreeinclude",
    "an editor's settings": (
        ".vscode/** *.code-workspace .idea/** .run/** .zed/** .devcontainer/** .devcontainer.json"
        " .dir-locals.el .exrc .nvim.lua .nvimrc .vimrc .helix/**"
    ),
    "an agent's instructions": (
        "AGENTS.md CLAUDE.md CLAUDE.local.md GEMINI.md .cursorrules .github/copilot-instructions.md"
        " .aider.conf.yml"
    ),
    "a CI file": (
        ".github/workflows/** .github/actions/** .gitlab-ci.yml .gitlab/ci/** .circleci/** .ci/**"
        " Jenkinsfile .travis.yml azure-pipelines.yml bitbucket-pipelines.yml .buildkite/**"
        " .woodpecker/** .woodpecker.yml .drone.yml .forgejo/workflows/** .gitea/workflows/**"
    ),
    "package scripts, or a package manager's settings": (
        "package.json .npmrc .yarnrc .yarnrc.yml .yarn/{plugins,releases}/** .pnpmfile.cjs"
        " pnpm-workspace.yaml binding.gyp setup.py setup.cfg pyproject.toml uv.toml Gemfile"
        " *.gemspec composer.json build.rs .cargo/config .cargo/config.toml"
    ),
    "a build or task script": (
        "Makefile GNUmakefile {,.}justfile Taskfile.{yml,yaml} Rakefile tox.ini noxfile.py"
        " {build,settings}.gradle{,.kts} gradlew mvnw pom.xml CMakeLists.txt"
    ),
    "loaded by a tool as it starts": (
        ".envrc {,.}mise{,.local}.toml .tool-versions rust-toolchain{,.toml} {flake,shell}.nix"
        " conftest.py {site,user}customize.py *.pth .gdbinit"
    ),
}


def flag(policy: PathPolicy, paths: Iterable[str]) -> list[Noted]:
    """The `paths` that could run on the host, each with the reason. It blocks for a long list."""
    kinds = [
        (compiled(tuple(f"**/{name}" for name in names.split()), ignore_case=True), why)
        for why, names in _RISKS.items()
    ]
    kinds.append((policy.read_only, "an agent's or a tool's settings"))
    found = (
        (path, next((why for globs, why in kinds if globs.covers(path)), "")) for path in paths
    )
    return [Noted(readable(path), why) for path, why in found if why]
