"""The project's checks. `nox` runs `lint`, `types`, `tests` and `install`."""

import re
from pathlib import Path
from tempfile import TemporaryDirectory
from zipfile import ZipFile

import nox

nox.options.sessions = ["lint", "types", "tests", "install"]
nox.options.error_on_missing_interpreters = True

ROOT = Path(__file__).parent
PROJECT = nox.project.load_toml(ROOT / "pyproject.toml")
DISTRIBUTIONS = [ROOT, *sorted(ROOT.glob("plugins/infer_*"))]
EXTRAS = ",".join(PROJECT["project"]["optional-dependencies"])
EDITABLE = [argument for folder in DISTRIBUTIONS for argument in ("--editable", str(folder))]
PINNED = ("--constraint", str(ROOT / "constraints.txt"))
PROTO = ROOT / "src/infercore/cluster/wire/node.proto"


def group(*names: str) -> tuple[str, ...]:
    return nox.project.dependency_groups(PROJECT, *names)


@nox.session
def lint(session: nox.Session) -> None:
    """Style, the rules on what may import what, and that the stubs are fresh."""
    session.install(*group("lint", "stubs"))
    session.install("--no-deps", *EDITABLE)
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")
    session.run("lint-imports")
    with TemporaryDirectory() as scratch:
        generate_stubs(session, Path(scratch))
        for fresh in Path(scratch).rglob("*.py*"):
            if fresh.read_text() != PROTO.with_name(fresh.name).read_text():
                session.error(f"{fresh.name} does not match {PROTO.name}. Run: nox -s stubs")


@nox.session
def stubs(session: nox.Session) -> None:
    """Regenerate the gRPC stubs."""
    session.install(*group("stubs"))
    generate_stubs(session, ROOT / "src")


@nox.session
def types(session: nox.Session) -> None:
    """Strict mypy on everything but the tests."""
    session.install(*PINNED, *group("types"), *EDITABLE)
    session.run("mypy")


@nox.session
def tests(session: nox.Session) -> None:
    """Every test, on the project installed as the README says. It downloads two small models."""
    session.install(*PINNED, *group("test", "reference"), f".[{EXTRAS}]")
    session.run("pytest", *session.posargs)


@nox.session(python=nox.project.python_versions(PROJECT))
def pythons(session: nox.Session) -> None:
    """The tests that need neither torch nor a download. The oldest Python also gets the oldest numpy."""
    numpy = "numpy<2" if session.python == "3.10" else "numpy"
    session.install(*group("test"), numpy, ".[onnx,dummy]")
    session.run(
        "pytest", "--ignore=tests/reference", "--ignore=plugins/infer_torch", "-k", "not torch", *session.posargs
    )


@nox.session
def gpu(session: nox.Session) -> None:
    """Check and time the torch engine on this machine's GPU, with the newest torch."""
    session.install(*group("test"), f".[{EXTRAS}]")
    session.run("python", "-m", "benchmarks.gpu", *session.posargs)


@nox.session
def dist(session: nox.Session) -> None:
    """Build the files to publish, in dist/."""
    build(session, ROOT / "dist")


@nox.session
@nox.parametrize("route", ["wheels", "git"])
def install(session: nox.Session, route: str) -> None:
    """Install as a user would, from built wheels or from the last commit, and run outside the checkout."""
    with TemporaryDirectory() as scratch:
        if route == "wheels":
            build(session, Path(scratch))
            (core,) = Path(scratch).glob("infercore-*.whl")
            source = ["--find-links", scratch, f"infercore[{EXTRAS}]=={core.name.split('-')[1]}"]
        else:
            commit = str(session.run("git", "rev-parse", "HEAD", external=True, silent=True)).strip()
            url = ROOT.as_uri().replace("file://", "file://localhost", 1)  # pip before 24.1 needs a host
            source = [f"infercore[{EXTRAS}] @ git+{url}@{commit}"]
        with session.chdir(scratch):
            session.install(*PINNED, *source)
            if route == "git":  # again, since the second time pip takes the wheel that it cached
                names = ["infercore", *(f"infercore-{extra}" for extra in EXTRAS.split(","))]
                session.run("pip", "uninstall", "--yes", *names, silent=True)
                session.install(*PINNED, *source)
            session.run("pip", "check")
            real = ["--model", "HuggingFaceTB/SmolLM2-135M-Instruct"]
            for model in (["--engine", "dummy"], real, ["--engine", "torch", *real]):
                command = ["infercore", "run", "What is the capital of France?", *model]
                answer = str(session.run(*command, env={"INFERCORE_CACHE_DIR": scratch}, silent=True, stderr=None))
                if ("dummy" * 9 if "dummy" in model else "Paris") not in answer:
                    session.error(f"{' '.join(command)} said {answer!r}")


def generate_stubs(session: nox.Session, target: Path) -> None:
    outputs = [f"--{kind}_out={target}" for kind in ("python", "pyi", "grpc_python")]
    session.run("python", "-m", "grpc_tools.protoc", f"-I{ROOT / 'src'}", *outputs, str(PROTO))


def build(session: nox.Session, target: Path) -> None:
    """Each wheel is built from its source package, so this checks both."""
    session.install("build", "twine")
    for folder in DISTRIBUTIONS:
        session.run("python", "-m", "build", "--outdir", str(target), str(folder), silent=True)
    session.run("twine", "check", "--strict", *map(str, target.glob("infercore*")))
    for wheel in target.glob("*.whl"):
        with ZipFile(wheel) as archive:
            metadata = next(archive.read(name) for name in archive.namelist() if name.endswith("/METADATA"))
        if re.search(rb"^Requires-Dist:.*@", metadata, re.MULTILINE):
            session.error(f"{wheel.name} depends on a URL, which an index would refuse.")
