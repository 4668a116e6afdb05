"""Installs the wheel and the git URL, each in a new environment, and uses them as a user would.

The wheel is built from the sdist, and goes to the oldest supported Python, which is the argument. The git URL
goes to the Python that runs this, with no compiler.
"""

import concurrent.futures
import json
import os
import pathlib
import shlex
import subprocess
import sys
import tempfile

ROOT = pathlib.Path(__file__).resolve().parent.parent
# Nothing may lead Python back to the checkout, or git to another repository.
ENVIRON = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHONPATH", "GIT_"))}
ENVIRON["JAX_ENABLE_COMPILATION_CACHE"] = "false"  # Nor may a run leave programs in the user's cache.


def run(
    *command: object, cwd: pathlib.Path, status: int = 0, **variables: str
) -> subprocess.CompletedProcess[str]:
    words = list(map(str, command))
    done = subprocess.run(
        words, cwd=cwd, env=ENVIRON | variables, capture_output=True, text=True, timeout=900
    )
    if done.returncode != status:
        sys.exit(f"{shlex.join(words)}\n{done.stdout}{done.stderr}exit status {done.returncode}")
    return done


def snapshot(scratch: pathlib.Path) -> pathlib.Path:
    """A new repository that holds the working tree, and none of its ignored build products.

    The checkout's own `.git` is not read, so it may be shallow, detached, another user's or missing.
    """
    source = scratch / "source"
    run("git", "init", source, cwd=scratch)
    git = ("git", f"--git-dir={source / '.git'}", "-c", "user.name=jaxops", "-c", "user.email=")
    run(*git, f"--work-tree={ROOT}", "add", "--all", cwd=ROOT)
    run(*git, "commit", "--no-verify", "--no-gpg-sign", "--message=The working tree", cwd=source)
    run(*git, "reset", "--hard", cwd=source)
    return source


class Environment:
    """A virtual environment with nothing in it, not even pip, and an empty folder to work in."""

    def __init__(self, folder: pathlib.Path, python: str, source: pathlib.Path, has_compiler: bool) -> None:
        self.has_compiler = has_compiler
        self.bin, self.empty, self.source = folder / "bin", folder / "empty", source
        self.empty.mkdir(parents=True)
        run(python, "-m", "venv", "--without-pip", folder, cwd=self.empty)

    def install(self, requirement: str) -> None:
        pip = (sys.executable, "-m", "pip", "--python", self.bin / "python")
        tools = {} if self.has_compiler else dict.fromkeys(("CC", "CXX"), str(self.empty / "no-compiler"))
        run(*pip, "install", "--no-compile", requirement, cwd=self.empty, **tools)

    def check_package(self) -> None:
        implementation = "cpu" if self.has_compiler else "xla"
        run(self.bin / "python", ROOT / ".ci/check_installed.py", self.source, implementation, cwd=self.empty)

    def jaxops(self, *arguments: str, status: int = 0) -> subprocess.CompletedProcess[str]:
        done = run(self.bin / "jaxops", *arguments, cwd=self.empty, status=status)
        assert not list(self.empty.iterdir()), f"jaxops {arguments[0]} left files behind"
        return done

    def generate(self) -> str:
        done = self.jaxops("generate", "--json", "--max-new-tokens", "8", "What is the capital of France?")
        text = json.loads(done.stdout)["results"][0]["text"]
        assert "Paris" in text, text
        assert "warning" not in done.stderr.lower() and "PyTorch" not in done.stderr, done.stderr
        return text


def try_wheel(environment: Environment, wheel: pathlib.Path) -> str:
    """First with no extra: the operators, `check` and `bench` need none, and `generate` names its own."""
    environment.install(str(wheel))
    environment.check_package()
    environment.jaxops("check", "kv_cache_update/odd")
    environment.jaxops("bench", "update/1K")
    error = environment.jaxops("generate", "Hello", status=1).stderr
    assert "extra 'models'" in error and error.count("\n") == 1, error
    environment.install(f"{wheel}[models]")
    return environment.generate()


def try_source(environment: Environment, requirement: str) -> str:
    environment.install(requirement)
    environment.check_package()
    return environment.generate()


def main(oldest_python: str) -> None:
    if not oldest_python:
        sys.exit(
            "The oldest Python in the Makefile's VERSIONS was not found; install it, or pass VERSIONS=..."
        )
    with tempfile.TemporaryDirectory() as folder, concurrent.futures.ThreadPoolExecutor() as pool:
        scratch = pathlib.Path(folder)
        source = snapshot(scratch)

        def new(name: str, python: str = sys.executable) -> Environment:
            return Environment(scratch / name, python, source, has_compiler=name != "git")

        trials = {"git": pool.submit(try_source, new("git"), f"jaxops[models] @ git+{source.as_uri()}")}
        # This builds the wheel from the sdist.
        run(sys.executable, "-m", "build", "--outdir", scratch, source, cwd=scratch)
        [wheel] = scratch.glob("*.whl")
        trials["wheel"] = pool.submit(try_wheel, new("wheel", oldest_python), wheel)
        for name, trial in trials.items():
            print(f"{name}: {trial.result()!r}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
