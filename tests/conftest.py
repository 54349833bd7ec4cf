import gc
import os
import signal
import subprocess
import sys
import textwrap

import certifi
import pytest
from hypothesis import settings

import runback
from runback import store
from runback.capture.guard import handles, reruns
from runback.runtime.pipeline.definitions import decorated_names
from runback.sdk.bootstrap import install_hooks
from tests.support.postgres import any_store, postgres, postgres_server  # noqa: F401
from tests.support.server import Server

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# A shell starts background jobs with Ctrl-C ignored, and the agents under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

for name in (
    *("OPENAI_AGENTS_DISABLE_TRACING", "HF_HUB_DISABLE_TELEMETRY", "HF_HUB_OFFLINE"),
    *("CREWAI_DISABLE_TELEMETRY", "CREWAI_DISABLE_TRACKING", "CREWAI_DISABLE_VERSION_CHECK"),
    *("LITELLM_LOCAL_MODEL_COST_MAP", "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS"),
):
    os.environ[name] = "true"
for name in ("LANGSMITH_TRACING", "ANONYMIZED_TELEMETRY", "CREWAI_TRACING_ENABLED"):
    os.environ[name] = "false"

# Many containers forbid bytecode, and every process that a test starts would compile Runback anew.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Imports the tests with the garbage collector off, since nearly all that they load stays."""
    gc.disable()
    try:
        return (yield)
    finally:
        # This unfreezes the heap the first time, which would otherwise be in some test's rerun.
        handles._frozen_files()
        gc.freeze()
        gc.enable()


def pytest_collection_modifyitems(items):
    if not os.environ.get("RUNBACK_TESTS_MAY_NOT_SKIP"):
        skip = pytest.mark.skip(reason="it is slow: .ci/run has it, and so has pytest -m slow")
        for item in items:
            if item.get_closest_marker("slow") and "slow" not in item.config.option.markexpr:
                item.add_marker(skip)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """CI provides everything that a test can need, so there a skip is a failure."""
    report = yield
    if report.skipped and os.environ.get("RUNBACK_TESTS_MAY_NOT_SKIP"):
        report.outcome, report.longrepr = "failed", f"skipped: {report.longrepr}"
    return report


@pytest.fixture(autouse=True, scope="session")
def _one_certificate(tmp_path_factory):
    """Every HTTP client loads the trusted certificates when it is made, and no test needs them.

    That takes longer than most tests. An empty file would be refused, so one certificate is left.
    """
    end = "-----END CERTIFICATE-----\n"
    file = tmp_path_factory.mktemp("certificates") / "one.pem"
    file.write_text(certifi.contents().partition(end)[0] + end)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SSL_CERT_FILE", str(file))
        yield


@pytest.fixture(autouse=True)
def _isolated(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RUNBACK_STORE", str(tmp_path / "store"))
    monkeypatch.setenv("NO_PROXY", "*")
    for name in ("FORCE_COLOR", "NO_COLOR", "COLUMNS", "OPENAI_API_KEY", "OPENAI_BASE_URL"):
        monkeypatch.delenv(name, raising=False)
    earlier = set(store._open)
    yield
    # A store keeps its files open, and a thousand of them would be more than most systems allow.
    for place in store._open.keys() - earlier:
        store._open.pop(place).database.close()


@pytest.fixture(autouse=True)
def _own_decorated_names():
    """A decorated function narrows the search for a plain tool of its name in that process.

    So the functions that a test decorates are forgotten after it, unless a module holds them.
    """
    names, modules = set(decorated_names), sys.modules.copy()
    yield
    new_names = decorated_names.keys() - names
    if not new_names:
        return
    imported = [module for name, module in sys.modules.copy().items() if name not in modules]
    namespaces = [vars(module) for module in imported if type(module) is type(sys)]
    for name in new_names:
        functions = decorated_names[name]
        if not any(function in held for held in namespaces for function in functions):
            del decorated_names[name]


@pytest.fixture(scope="session")
def _test_modules():
    """Takes the modules of tests out of `sys.modules`, and gives them by name.

    Runback takes every loaded test for the user's code. It would search them all for each tool,
    and find other tests' functions of the same name.
    """
    # Installing the hooks rebinds names such as `from time import time`, in loaded modules only.
    install_hooks()
    reruns.install()
    names = [name for name in sys.modules if name.startswith("tests.") and ".test_" in name]
    return {name: sys.modules.pop(name) for name in names}


@pytest.fixture(autouse=True, scope="module")
def _own_modules(request, _test_modules):
    """Puts back this module of tests, and those from which it imports, while its tests run."""
    origins = [getattr(value, "__module__", None) for value in vars(request.module).values()]
    with pytest.MonkeyPatch.context() as patch:
        for name in _test_modules.keys() & {request.module.__name__, *origins}:
            patch.setitem(sys.modules, name, _test_modules[name])
        yield


@pytest.fixture(autouse=True, scope="module")
def _frozen_heap():
    """Keeps what earlier tests loaded out of each collection, and out of each search for a tool."""
    gc.collect()
    gc.freeze()


@pytest.fixture
def journal():
    return runback.Journal()


@pytest.fixture
def server():
    with Server() as running:
        yield running


@pytest.fixture
def write(tmp_path):
    def write(name, source):
        file = tmp_path / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(textwrap.dedent(source))
        return file

    return write


@pytest.fixture
def cli():
    """Runs the command in a real process. The word `python` stands for this Python."""

    def cli(*words, code=0, env=None, **options):
        words = [sys.executable if word == "python" else str(word) for word in words]
        done = subprocess.run(
            [sys.executable, "-m", "runback", *words],
            capture_output=True,
            text=True,
            timeout=120,
            env={**os.environ, **(env or {})},
            **options,
        )
        assert done.returncode == code, done.stdout + done.stderr
        return done

    return cli
