"""The project's checks. `nox` runs those that a change must pass, and `nox -t matrix` runs every environment."""

import platform
import re
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory
from zipfile import ZipFile

import nox

nox.options.error_on_missing_interpreters = True

ROOT = Path(__file__).parent
PROJECT = nox.project.load_toml(ROOT / "pyproject.toml")
DISTRIBUTIONS = [ROOT, *sorted(ROOT.glob("plugins/infer_*"))]
PLUGINS = list(PROJECT["project"]["optional-dependencies"])
EXTRAS = ",".join(PLUGINS)
EDITABLE = [argument for folder in DISTRIBUTIONS for argument in ("--editable", str(folder))]
PINNED = ("--constraint", str(ROOT / "constraints.txt"))
PROTO = ROOT / "src/infercore/cluster/wire/node.proto"
NATIVE = str(ROOT / "plugins/infer_native")
EXAMPLE = "examples/numpy_engine"
# Most of the cluster's tests only wait, so there are more workers than cores.
PYTEST = ("pytest", "--numprocesses=4", "--dist=loadfile", "--no-loadscope-reorder")
# UBSan traps, and ASan reports that, since gcc's UBSan writes no log file beside ASan. -O3 takes a minute to compile.
SANITIZERS = "-O1 -g -fsanitize=address,undefined,float-cast-overflow -fsanitize-undefined-trap-on-error"
SANITIZED = (
    *("plugins/infer_native", "-p", "plugins.infer_native.tests.heap_memory", "-p", "no:faulthandler"),
    *("-k", "not (frees_memory or no_new_memory or under_a_third)"),  # these measure the memory that ASan replaces
)
FUZZED = ["tool_calls", "headers", "steps", "gguf_models"]
AGENTS = ("@openai/codex", "@anthropic-ai/claude-code", "ai", "@ai-sdk/openai", "zod")
ARM_TOOLS = ("qemu-aarch64", "aarch64-linux-gnu-gcc")
NO_SERVER = "NVIDIA builds the Triton server only for Linux."


def group(*names: str) -> tuple[str, ...]:
    return nox.project.dependency_groups(PROJECT, *names)


@nox.session(tags=["matrix"])
def lint(session: nox.Session) -> None:
    """Style, the rules on what may import what, and that the stubs are fresh."""
    session.install(*group("lint", "stubs"))
    session.install("--no-deps", *EDITABLE)
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")
    session.run("lint-imports")
    session.run("hadolint", "deploy/Dockerfile")
    with TemporaryDirectory() as scratch:
        generate_stubs(session, Path(scratch))
        for fresh in Path(scratch).rglob("*.py*"):
            if fresh.read_text() != PROTO.with_name(fresh.name).read_text():
                session.error(f"{fresh.name} does not match {PROTO.name}. Run: nox -s stubs")


@nox.session(tags=["matrix"])
def together(session: nox.Session) -> None:
    """Strict mypy and every test, with all the plugins installed as the README says. It downloads six small models."""
    session.env["PYTHONDONTWRITEBYTECODE"] = ""  # only what is imported is compiled, and only once
    with ThreadPoolExecutor() as pool:  # each mostly uses one core
        server = pool.submit(install_triton_server, session) if sys.platform == "linux" else None
        arm = pool.submit(install_arm_python, session)
        session.install("--no-compile", *PINNED, *group("test", "reference", "types"), f".[{EXTRAS}]")
        session.run("pip", "check")
        session.run("mypy")
    arm.result()
    if server is not None:
        server.result()
        session.run(*PYTEST, *session.posargs)
    else:
        session.warn(f"{NO_SERVER} The tests that need it are left out.")
        session.run(*PYTEST, "--ignore=plugins/infer_triton", "-k", "not and_triton", *session.posargs)


@nox.session(default=False, tags=["matrix"])
def example(session: nox.Session) -> None:
    """The tutorial's engine, as a distribution of its own: the conformance suite, and a stage of a cluster."""
    session.install(*group("test"), ".[onnx]")
    session.install(f"./{EXAMPLE}")  # afterwards, so that pip does not look for infercore on an index
    session.run("pytest", EXAMPLE, *session.posargs)


@nox.session(default=False, tags=["matrix"])
def lm_eval(session: nox.Session) -> None:
    """lm-eval gets the same scores and answers from the server as from transformers."""
    session.install(*PINNED, "httpx", "lm-eval[api,hf]", ".[onnx]")
    session.run("python", "-m", "tools.check_lm_eval")


@nox.session(default=False, tags=["matrix"])
def agents(session: nox.Session) -> None:
    """The newest Codex, Claude Code and Vercel AI SDK work as the manual says, each in a network with only loopback."""
    if sys.platform != "linux":
        session.skip("It needs Linux's network namespaces.")
    session.install(*group("test"), ".")
    with TemporaryDirectory() as folder:  # no install scripts, so that none of their code runs outside those networks
        session.run("npm", "install", "--prefix", folder, "--ignore-scripts", "--no-audit", *AGENTS, external=True)
        session.run("pytest", "tests/agents/check_agents.py", *session.posargs, env={"AGENTS": folder})


@nox.session(python=nox.project.python_versions(PROJECT), default=False, tags=["matrix"])
def core(session: nox.Session) -> None:
    """The core's tests that need neither torch nor real weights. Python 3.10 gets the oldest numpy."""
    session.install(*group("test"), "numpy<2" if session.python == "3.10" else "numpy", ".[native,onnx,dummy,gguf]")
    left_out = "--ignore=tests/reference", "--ignore=tests/compat", "-k", "not torch"
    session.run(*PYTEST, "tests", *left_out, *session.posargs)


@nox.session(default=False, tags=["matrix"])
@nox.parametrize("name", PLUGINS, ids=PLUGINS)
def plugin(session: nox.Session, name: str) -> None:
    """One plugin, alone in its environment, against the conformance suite. One that is no engine gets an engine."""
    if name == "ray":
        session.install(*group("test"), ".[ray,dummy]")
        session.run("pytest", "plugins/infer_ray", "-k", "not real_model", *session.posargs)
        return
    if name == "gguf":
        session.install(*group("test"), ".[gguf,native]")
        session.run("pytest", "plugins/infer_gguf", *session.posargs)
        return
    if name == "triton":
        if sys.platform != "linux":
            session.skip(NO_SERVER)
        install_triton_server(session)
    session.install(*PINNED, *group("test"), f".[{name}]")
    session.run("pip", "check")
    session.run("pytest", f"plugins/infer_{name}/tests/test_{name}_conformance.py", *session.posargs)


@nox.session(default=False, tags=["matrix"])
@nox.parametrize("route", ["wheels", "git"])
def install(session: nox.Session, route: str) -> None:
    """Install as a user would, from built wheels or from the last commit, and run outside the checkout."""
    with TemporaryDirectory() as scratch:
        if route == "wheels":
            build(session, Path(scratch))
            (wheel,) = Path(scratch).glob("infercore-*.whl")
            source = ["--find-links", scratch, f"infercore[{EXTRAS}]=={wheel.name.split('-')[1]}"]
        else:
            commit = str(session.run("git", "rev-parse", "HEAD", external=True, silent=True)).strip()
            url = ROOT.as_uri().replace("file://", "file://localhost", 1)  # pip before 24.1 needs a host
            source = [f"infercore[{EXTRAS}] @ git+{url}@{commit}"]
        with session.chdir(scratch):
            session.install(*PINNED, *source)
            if route == "git":  # again, since the second time pip takes the wheel that it cached
                session.run(
                    "pip", "uninstall", "--yes", "infercore", *(f"infercore-{name}" for name in PLUGINS), silent=True
                )
                session.install(*PINNED, *source)
            session.run("pip", "check")
            real = ["--model", "HuggingFaceTB/SmolLM2-135M-Instruct"]
            for model in (["--engine", "dummy"], real, ["--engine", "torch", *real]):
                command = ["infercore", "run", "What is the capital of France?", *model]
                answer = str(session.run(*command, env={"INFERCORE_CACHE_DIR": scratch}, silent=True, stderr=None))
                if ("dummy" * 9 if "dummy" in model else "Paris") not in answer:
                    session.error(f"{' '.join(command)} said {answer!r}")


@nox.session(default=False, tags=["matrix"])
@nox.parametrize("compiler", ["gcc", "clang"], ids=["gcc", "clang"])
def wheel(session: nox.Session, compiler: str) -> None:
    """The native engine's wheel, repaired by auditwheel, answers where there is no compiler, and passes its tests."""
    if sys.platform != "linux":
        session.skip("auditwheel is for Linux. The release workflow checks the wheel for macOS.")
    session.install(*group("test"), "auditwheel", "patchelf", ".[onnx,gguf]")
    with TemporaryDirectory() as built, TemporaryDirectory() as repaired:
        session.run("pip", "wheel", "--no-deps", "--wheel-dir", built, NATIVE, env={"CC": compiler})
        session.run("auditwheel", "repair", "--wheel-dir", repaired, *map(str, Path(built).iterdir()))
        session.install("--force-reinstall", "--no-deps", *map(str, Path(repaired).iterdir()))
    session.run("python", "tools/check_native_wheel.py")
    session.run("pytest", NATIVE, *session.posargs)


@nox.session(default=False, tags=["matrix"])
def sanitize(session: nox.Session) -> None:
    """The native engine's tests, with its kernels under ASan and UBSan. Any report fails it, from any process."""
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        session.skip("It needs gcc's sanitizers, on x86-64 Linux.")
    session.install(*group("test"), ".[onnx,gguf]", "--editable", NATIVE)  # which compiles at first use
    runtimes = [  # Python is not built with ASan, which must be loaded first, and must find C++'s exceptions
        str(session.run("gcc", f"-print-file-name={name}", external=True, silent=True)).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    with TemporaryDirectory() as reports:
        env = {
            "CC": f"""sh -c 'exec gcc "$@" {SANITIZERS}' gcc""",  # after the engine's own flags, to override -O3
            "LD_PRELOAD": " ".join(runtimes),
            "ASAN_OPTIONS": f"detect_leaks=0:handle_sigill=1:log_path={reports}/report",
            "PYTHONMALLOC": "malloc",
        }
        try:
            session.run("pytest", *SANITIZED, *session.posargs, env=env)
        finally:
            if found := [path.read_text() for path in Path(reports).iterdir()]:
                session.error("\n".join(["The sanitizers reported this. ILL is undefined behaviour.", *found]))


@nox.session(default=False)
@nox.parametrize("target", FUZZED, ids=FUZZED)
def fuzz(session: nox.Session, target: str) -> None:
    """Fuzz one of our parsers for ten minutes. Arguments go to libFuzzer, and the corpus stays in nox's cache."""
    session.install("atheris", ".", "./plugins/infer_gguf")
    corpus = str(session.cache_dir / "fuzz" / target)
    session.run("python", "-m", "tests.fuzz", target, corpus, "-max_total_time=600", *session.posargs)


@nox.session(default=False)
def smollm3(session: nox.Session) -> None:
    """SmolLM3-3B reasons and completes a tool round trip. It downloads 6 GB."""
    session.install("httpx", "openai", ".[native,onnx]")
    session.run("python", "-m", "tools.check_tool_calls")


@nox.session(default=False)
def gpu(session: nox.Session) -> None:
    """Check and time the torch engine on this machine's GPU, with the newest torch."""
    session.install(*group("test", "reference"), ".[onnx,torch,dummy,gguf]")
    session.run("python", "-m", "benchmarks.gpu", *session.posargs)


@nox.session(default=False)
def stubs(session: nox.Session) -> None:
    """Regenerate the gRPC stubs."""
    session.install(*group("stubs"))
    generate_stubs(session, ROOT / "src")


@nox.session(default=False)
def record(session: nox.Session) -> None:
    """Record this version's public surface and a file of each stored format, which later versions must keep working."""
    session.install(*PINNED, *group("test", "reference"), f".[{EXTRAS}]")
    session.run("python", "-m", "tests.compat.record")


@nox.session(default=False)
def dist(session: nox.Session) -> None:
    """Build the files to publish, in dist/. Given a tag such as v0.1.0, check that each has that version.

    The native engine's wheel here is the plain one. The release workflow adds those with kernels.
    """
    session.env["CC"] = "false"
    build(session, ROOT / "dist")
    for tag in session.posargs:
        for wheel in (ROOT / "dist").glob("*.whl"):
            if f"v{wheel.name.split('-')[1]}" != tag:
                session.error(f"{wheel.name} is not of the version {tag}.")


def install_triton_server(session: nox.Session) -> None:
    folder = session.cache_dir / "triton"
    session.run("python", "tools/triton_server.py", str(folder))
    session.env["TRITON_SERVER"] = str((folder / "tritonserver").resolve())


def install_arm_python(session: nox.Session) -> None:
    if not all(map(shutil.which, ARM_TOOLS)) or platform.freedesktop_os_release()["ID"] != "debian":
        session.warn(f"The tests of Arm's kernels are skipped. They need Debian, with {' and '.join(ARM_TOOLS)}.")
        return
    session.run("python", "tools/arm_python.py", str(folder := session.cache_dir / "arm"))
    session.env["ARM_PYTHON"] = str((folder / "python").resolve())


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
