import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path
from types import SimpleNamespace

import pytest

# Pytester forgets the modules that are first imported during a test, so this is imported now.
from runback import Journal
from runback.pytest_plugin import failures

pytest_plugins = ["pytester"]

PROJECT = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]

AGENT = """
import os
import runback

@runback.step
def window():
    assert "RECORDING" in os.environ
    return {"days": 14}

@runback.effect
def refund(cents):
    assert "RECORDING" in os.environ

def main():
    is_due = window()["days"] < 20
    if is_due:
        refund(500)
    return "refunded" if is_due else "declined"

support = runback.agent(main)

if __name__ == "__main__":
    print(main())
"""


@pytest.fixture
def project(pytester, cli, tmp_path):
    """A project whose runs were recorded in a folder that is gone."""
    gone, tests = tmp_path / "gone", pytester.mkdir("tests")
    gone.mkdir()
    for folder in (gone, tests):
        (folder / "shop.py").write_text(AGENT)
    store, options = tests / "recordings", {"cwd": gone, "env": {"RECORDING": "1"}}
    cli("record", "--store", store, "--id", "script", "--", "python", "shop.py", **options)
    call = [sys.executable, "-c", "import shop; shop.support.with_options(id='call')()"]
    environment = {**os.environ, "RECORDING": "1", "RUNBACK_STORE": str(store)}
    subprocess.run(call, cwd=gone, env=environment, check=True)
    shutil.rmtree(gone)
    return tests


@pytest.fixture
def run_tests(pytester, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")

    def run_tests(source, *options):
        pytester.makepyfile(**{"tests/test_it": source})
        plugin = PROJECT["entry-points"]["pytest11"]["runback"]
        return pytester.runpytest_subprocess("-p", plugin, "--strict-markers", *options)

    return run_tests


def test_a_run_replays_and_forks_elsewhere_and_its_store_is_untouched(project, run_tests):
    def contents():
        return {file.name: file.read_bytes() for file in (project / "recordings").iterdir()}

    before = contents()
    result = run_tests("""
        from shop import support

        def test_command(recorded):
            assert recorded.replay("script", command=["python", "shop.py"]).matched == 2

        def test_function(recorded):
            assert recorded.replay("call", agent=support).outcome["value"] == "refunded"

        def test_fix(recorded):
            fork = recorded.fork("call", at="window", result={"days": 30}, agent=support)
            assert fork.outcome.after["value"] == "declined"
            assert recorded.journal().diff("call", fork.id).first.name == "window"

        def test_no_fork_is_left_behind(recorded):
            assert len(recorded.journal().runs()) == 2
    """)
    result.assert_outcomes(passed=4)
    assert contents() == before


@pytest.mark.parametrize(
    "call",
    [
        "replay('script', command=['python', 'shop.py'])",
        "replay('call', agent=support)",
    ],
)
def test_drift_fails_with_the_step_the_field_and_both_values(project, run_tests, call):
    (project / "shop.py").write_text(AGENT.replace("500", "900"))
    result = run_tests(f"from shop import support\ndef test_it(recorded): recorded.{call}")
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(
        ["Replay of *: drift*", "*step 2 (refund) changed at cents", "*recorded*500", "*now*900"]
    )
    result.stdout.no_fnmatch_line("*runback/*.py*")


def test_a_fork_that_does_not_reach_its_position_fails(project, run_tests):
    (project / "shop.py").write_text(AGENT.replace("window", "policy"))
    result = run_tests("""
        def test_it(recorded):
            recorded.fork("script", at=2, result=1, command=["python", "shop.py"])
    """)
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["Fork of script at step 2: drift", "First mismatch: step 1*"])


def test_missing_evidence_fails(pytester, run_tests, cli):
    pytester.makepyfile(**{"tests/odd": "import runback\nrunback.step(lambda: object())()"})
    cli("record", "--store", "tests/recordings", "--", "python", "tests/odd.py", cwd=pytester.path)
    result = run_tests("def test_it(recorded): recorded.replay(command=['python', 'odd.py'])")
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["Replay of *: unverifiable*", "Cannot be checked: step 1*"])


def test_what_is_missing_is_named_without_a_traceback(project, run_tests):
    result = run_tests("""
        def test_run(recorded): recorded.replay("other", command=["python", "shop.py"])
        def test_store(recorded): recorded.replay(store="nowhere")
        def test_command(recorded): recorded.replay("script")
        def test_file(recorded): recorded.replay("script", command=["python", "agent.py"])
    """)
    result.assert_outcomes(failed=4)
    result.stdout.fnmatch_lines(
        [
            "There is no run 'other' in *tests/recordings.",
            "List the runs with: runback runs --store *",
            "There is no store at *tests/nowhere.",
            "A test has to say what to run*",
            "There is no file agent.py in *tests.",
            "*unless directory= names another.",
        ]
    )
    result.stdout.no_fnmatch_line("*runback/*.py*")


def test_the_argument_outranks_the_marker_which_outranks_the_ini(pytester, project, run_tests):
    shutil.copytree(project / "recordings", project / "marked")
    (project / "recordings").rename(pytester.path / "shared")
    pytester.makeini("[pytest]\nrunback_store = shared")
    result = run_tests("""
        import pytest

        def test_ini(recorded): recorded.journal().show("call")

        @pytest.mark.runback(store="marked")
        def test_marker(recorded): assert recorded.journal() is recorded.journal("marked")

        @pytest.mark.runback("nowhere")
        def test_argument(recorded): recorded.journal("../shared").show("call")
    """)
    result.assert_outcomes(passed=3)


def test_a_test_run_that_does_not_use_it_does_not_import_runback(run_tests):
    result = run_tests("import sys\ndef test_it(): assert 'runback' not in sys.modules")
    result.assert_outcomes(passed=1)


def test_without_its_key_a_replay_goes_on_and_a_fork_names_it(pytester, run_tests):
    tests = pytester.mkdir("tests")
    keyed = AGENT.replace("def main():", "def main():\n    os.environ['SHOP_API_KEY']")
    (tests / "shop.py").write_text(keyed)
    given = {"RECORDING": "1", "SHOP_API_KEY": "sk-0123456789", "RUNBACK_STORE": "recordings"}
    call = [sys.executable, "-c", "import shop; shop.support()"]
    subprocess.run(call, cwd=tests, env=os.environ | given, check=True)
    result = run_tests("""
        import os, shop

        def test_replay(recorded):
            recorded.replay(agent=shop.support)
            assert "SHOP_API_KEY" not in os.environ

        def test_fork(recorded):
            recorded.fork(at="window", result={"days": 30}, agent=shop.support)
    """)
    result.assert_outcomes(passed=1, failed=1)
    result.stdout.fnmatch_lines(["*the recording had SHOP_API_KEY*"])


def test_a_bundle_beside_the_tests_is_the_default(project, run_tests):
    Journal(project / "recordings").export(["script", "call"], project / "recordings.runback")
    shutil.rmtree(project / "recordings")
    (project / "cut.runback").write_bytes((project / "recordings.runback").read_bytes()[:99])
    result = run_tests(
        """
        import shop

        def test_whole(recorded):
            recorded.replay("script", command=["python", "shop.py"])
            recorded.replay("call", agent=shop.support)

        def test_cut(recorded):
            recorded.replay(store="cut.runback", agent=shop.support)
        """
    )
    result.assert_outcomes(passed=1, failed=1)
    result.stdout.fnmatch_lines(["*cut.runback: The bundle is cut off*"])


def test_the_failure_of_a_sweep_is_escaped_and_counts_what_it_leaves_out():
    case = SimpleNamespace(fault="timeout", step=1, name="pay\x1b[2J", reason="", cause="drift")
    message = failures.of_sweep(SimpleNamespace(findings=[], not_covered=[case] * 12), None)
    assert "(pay\\x1b[2J)" in message
    assert message.endswith("and 2 more")
