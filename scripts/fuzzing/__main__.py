"""Runs each target in a process of its own, since libFuzzer ends the one that it runs in."""

import multiprocessing
import os
import re
import sys
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["gateway", "fuzzing"]):
    from fuzzing import network, planes, search, terminal
    from fuzzing.target import TARGETS, Target

__all__ = ["network", "planes", "search", "terminal"]  # They fill TARGETS.
MAX_INPUT_BYTES = 4096
HANG_SECONDS = 10


def fuzz(target: Target, folder: Path, seconds: str) -> None:
    corpus, words = folder / "corpus", folder / "words"
    corpus.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(target.seeds):
        (corpus / f"seed-{number}").write_bytes(seed)
    escaped = ("".join(f"\\x{byte:02x}" for byte in word) for word in target.words)
    words.write_text("".join(f'"{word}"\n' for word in escaped))
    os.dup2(os.open(folder / "log", os.O_WRONLY | os.O_CREAT | os.O_TRUNC), sys.stderr.fileno())
    options = [f"-max_total_time={seconds}", f"-max_len={MAX_INPUT_BYTES}", f"-dict={words}"]
    options += [f"-timeout={HANG_SECONDS}", f"-artifact_prefix={folder}/"]
    atheris.Setup([sys.argv[0], *options, str(corpus)], target.check)
    atheris.Fuzz()


def main(base: str, seconds: str, *names: str) -> None:
    if set(names) - set(TARGETS):
        sys.exit(f"error: the targets are {', '.join(TARGETS)}")
    for name in names or TARGETS:
        folder = Path(base, name)
        process = multiprocessing.get_context("fork").Process(
            target=fuzz, args=(TARGETS[name], folder, seconds)
        )
        process.start()
        process.join()
        log = (folder / "log").read_text(errors="replace")
        done = re.search(r"#(\d+)\s+DONE\s+cov: (\d+)", log)
        if process.exitcode or not done:
            sys.exit("\n".join([*log.splitlines()[-12:], f"error: {name} failed; see {folder}"]))
        print(f"{name:8} {int(done[1]):>9,} inputs, {done[2]:>3} edges, no finding", flush=True)


main(*sys.argv[1:])
