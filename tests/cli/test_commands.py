import json
import os
import pty
import shlex
import subprocess
import sys

import pytest

import runback
from runback.cli import main
from tests.support.server import completion

AGENT = """
    import os, sys, httpx

    def main():
        body = {"model": "small", "messages": [{"role": "user", "content": "hello there"}]}
        key = {"Authorization": os.environ["OPENAI_API_KEY"]}
        url = os.environ["OPENAI_BASE_URL"] + "/chat/completions"
        print(httpx.post(url, json=body, headers=key).json()["choices"][0]["message"]["content"])
        if sys.argv[1:]:
            sys.exit(int(sys.argv[1]))

    if __name__ == "__main__":
        main()
"""


@pytest.fixture
def env(server, write):
    write("agent.py", AGENT)
    server.answer = lambda request: completion(f"hi from {request.json['model']}")
    return {"OPENAI_BASE_URL": server.url, "OPENAI_API_KEY": "made-up"}


@pytest.mark.slow
@pytest.mark.parametrize("way", ["script", "module", "console script"])
def test_an_agent_without_the_import_records_and_replays_with_no_environment(
    cli, env, server, write, way
):
    write("support", f"#!{sys.executable}\nfrom agent import main\nmain()\n").chmod(0o755)
    command = {"script": ["python", "agent.py"], "module": ["python", "-m", "agent"]}
    done = cli("record", "--", *command.get(way, ["./support"]), 7, env=env, code=7)
    assert done.stdout == "hi from small\n"
    server.stop()
    run = json.loads(cli("show", "last", "--json").stdout)
    assert (run["status"], run["outcome"]) == ("failed", {"exit_code": 7, "stdout": done.stdout})
    replay = cli("replay", "last", "--json")
    assert (json.loads(replay.stdout)["verdict"], replay.stderr) == ("match", done.stdout)


@pytest.mark.slow
def test_drift_shows_the_field_and_both_values(cli, env, write):
    cli("record", "python", "agent.py", env=env)
    write("other.py", AGENT.replace("hello there", "hello you"))
    done = cli("replay", "last", "--", "python", "other.py", code=1)
    assert "step 1 (openai.chat) changed at body.messages[0].content" in done.stderr
    assert '"hello there"' in done.stderr
    assert '"hello you"' in done.stderr
    assert "Traceback" not in done.stderr
    mismatch = json.loads(
        cli("replay", "last", "--json", "--", "python", "agent.py", 3, code=1).stdout
    )
    assert mismatch["first_mismatch"]["path"] == "exit_code"


@pytest.mark.slow
def test_a_fork_says_when_the_code_changed_too(cli, env, write):
    cli("record", "--tag", "k=v", "python", "agent.py", env=env)
    fork = json.loads(
        cli("fork", "last", "--at", "model", "--model", "big", "--json", env=env).stdout
    )
    assert (fork["held"]["code"], fork["confounded"], fork["withheld"]) == (True, False, [])
    assert fork["outcome"]["after"]["stdout"] == "hi from big\n"
    write("agent.py", AGENT + "    # edited\n")
    assert "Confounded" in cli("fork", "last", "--at", 1, "--model", "big", env=env).stderr
    runs = json.loads(cli("runs", "--tag", "k=v", "--json").stdout)
    assert [bool(run["parent"]) for run in runs] == [True, True, False]


@pytest.mark.slow
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_result_file_reads_however_it_was_saved(cli, env, tmp_path, encoding):
    cli("record", "python", "agent.py", env=env)
    (tmp_path / "result.json").write_bytes('\r\n{"text": "é"}\r\n\r\n'.encode(encoding))
    assert cli("fork", "last", "--at", 1, "--result", "@result.json", env=env).stdout == "é\n"


def test_the_agent_sees_its_own_environment(cli, write, tmp_path):
    write("site/sitecustomize.py", "import builtins; builtins.customised = True")
    write(
        "look.py",
        """
        import os, sys
        names = sorted(name for name in os.environ if name != "PYTHONHASHSEED")
        print(customised, sys.argv, sys.path, os.environ["PYTHONPATH"], names, input())
        """,
    )
    env, words = {"PYTHONPATH": str(tmp_path / "site")}, ["look.py", "--json", "-x"]
    plain = subprocess.check_output(
        [sys.executable, *words], env={**os.environ, **env}, input="typed", text=True
    )
    assert cli("record", "python", *words, env=env, input="typed").stdout == plain


@pytest.mark.slow
def test_the_order_of_a_set_is_the_same_in_a_replay(cli, write):
    write("sets.py", "print(set('abcdefghijklmnop'))")
    cli("record", "python", "sets.py", env={"PYTHONHASHSEED": "random"})
    assert "match" in cli("replay", "last", "--strict").stderr


FUNCTION = """
    import dataclasses, runback

    @dataclasses.dataclass
    class Ticket:
        cents: int

    @runback.effect(simulate=lambda cents: "pretend")
    def pay(cents):
        print("paid", file=open("ledger", "a"))
        return "real"

    def double(cents):
        return cents * 2

    @runback.agent
    async def support(ticket):
        return pay(runback.step(name="amount")(lambda cents: cents)(ticket.cents))
"""
CALL = "import asyncio; asyncio.run(support(Ticket(5))); pay(1)"


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["guarded", "unguarded", "imported"])
def test_a_decorated_agent_replays_from_the_command_line(cli, write, tmp_path, layout):
    call = {"guarded": f"if __name__ == '__main__': {CALL}", "unguarded": CALL, "imported": ""}
    write("app/shop.py", FUNCTION + "    " + call[layout])
    script = "app/main.py" if layout == "imported" else "app/shop.py"
    write("app/main.py", f"from shop import *\n{CALL}")
    subprocess.run([sys.executable, script], check=True)
    assert "match" in cli("replay", "last").stderr
    assert "match" in cli("replay", "last", "--", "python", script).stderr
    fork = json.loads(
        cli("fork", "last", "--at", 1, "--tool", "amount=shop:double", "--json").stdout
    )
    assert fork["outcome"]["after"]["value"] == "pretend"
    assert fork["effects"]["after"][0]["input"] == {"cents": 10}
    assert (tmp_path / "ledger").read_text() == "paid\n" * 2


def test_the_commit_and_dirty_files_are_recorded(cli, write):
    write("a b.py", "pass")
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for words in (["init", "-q"], ["add", "."], ["commit", "-qm", "one"]):
        subprocess.run([*git, *words], check=True)
    write("a b.py", "pass  # edited")
    cli("record", "python", "a b.py")
    conditions = json.loads(cli("show", "last", "--json").stdout)["conditions"]
    assert conditions["commit"] == subprocess.getoutput("git rev-parse HEAD")
    assert list(conditions["dirty"]) == ["a b.py"]


def on_a_terminal(*words, **env):
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "runback", *words]
    subprocess.run(command, stdout=theirs, env={**os.environ, "TERM": "xterm", **env}, check=True)
    return os.read(ours, 65536).decode()


@pytest.mark.slow
def test_colour_is_for_terminals_and_recorded_text_stays_text(cli, env, server):
    hostile = "[bold]x[/bold] \x1b]0;title\x07\x9b2J"
    server.answer = lambda request: completion(hostile)
    cli("record", "python", "agent.py", env=env)
    assert "\x1b[" in on_a_terminal("show", "last")
    assert "\x1b" not in on_a_terminal("show", "last", NO_COLOR="1")
    for words in (["last"], ["last", "1"], ["last", "--conversation"], ["last", "--json"]):
        shown = cli("show", *words).stdout
        assert "[bold]x[/bold]" in shown
        assert not set("\x1b\x07\x9b") & set(shown)


def test_an_agent_on_a_terminal_is_still_on_one(write):
    write("tty_check.py", "import sys; print(sys.stdout.isatty())")
    assert on_a_terminal("record", sys.executable, "tty_check.py").strip() == "True"


@pytest.mark.slow
def test_a_closed_pipe_is_no_error(cli, env):
    cli("record", "python", "agent.py", env=env)
    reading, writing = os.pipe()
    os.close(reading)
    command = [sys.executable, "-m", "runback", "show", "last"]
    assert subprocess.run(command, stdout=writing, stderr=subprocess.PIPE).stderr == b""


@pytest.mark.slow
def test_the_demo_tells_its_story_and_its_suggestions_work(cli, journal):
    told = cli("demo").stdout
    assert "stand-in" in told
    assert "Payments made so far: 1." in told
    assert "Payments made by the cohort and the search: 0." in told
    assert "Payments made by the sweep: 0." in told
    sweep, cohort = journal.experiments()
    assert [finding.kind for finding in sweep.findings] == ["repeated_effect"]
    assert (cohort.improved, cohort.unchanged, cohort.verdict) == (8, 4, "improvement")
    assert "14 (get_refund_policy)" in told.partition("runback blame")[2]
    *_, fork, recorded = journal.runs()
    assert [step.kind for step in recorded.steps if step.number < 16].count("tool") == 7
    assert [run.step("refund").input["cents"] for run in (recorded, fork)] == [24900, 12450]
    # The demo forks these runs in its own process. Typed, the command has to start them.
    typed = "--at", "get_refund_policy", "--result", '{"full_refund_days": 0, "later_percent": 10}'
    assert "refunded $24.90" in cli("fork", cohort.rows[0].run, *typed).stderr
    show, again = told.partition("Try next:")[2].strip().splitlines()[:2]
    assert "(the answer)" in cli(*shlex.split(show)[1:]).stdout
    assert "allows no refund" in cli(*shlex.split(again)[1:]).stdout


def test_a_suggested_command_keeps_the_store(capsys, write):
    def told(*words):
        with pytest.raises(SystemExit):
            main([*words, "--store", "my store"])
        return "".join(capsys.readouterr())

    write("chat.json", '[{"role": "user", "content": "?"}, {"role": "assistant", "content": "!"}]')
    assert "Next: runback --store 'my store' show " in told("import", "chat.json")
    assert "with: runback --store 'my store' show " in told("show", "last", "9")


def test_steps_that_lack_the_same_thing_share_a_line(capsys, write):
    write("runback.toml", '[capture]\ntool = "hashes"\n')
    look = runback.step(lambda number: number)
    runback.agent(lambda: [look(number) for number in range(9)])()
    with pytest.raises(SystemExit):
        main(["show", "last"])
    [line] = [line for line in capsys.readouterr().out.splitlines() if "not captured" in line]
    assert "steps 1, 2, 3, 4, 5, 6 and 3 more, output" in line
