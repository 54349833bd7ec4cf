import base64
import os
import signal
import smtplib
from email.message import EmailMessage
from email.utils import formatdate, make_msgid

import pytest

import runback
from tests.support.mail import PASSWORD, MailServer


@pytest.fixture
def mail():
    with MailServer() as running:
        yield running


def logged_in(mail):
    smtp = smtplib.SMTP("127.0.0.1", mail.port)
    smtp.login("ann", PASSWORD)
    return smtp


def test_a_replay_sends_nothing_and_sees_the_same(mail, replays, steps, stored):
    def agent():
        message = EmailMessage()
        message["From"], message["To"] = "a@example.com", "b@example.com, nobody@example.com"
        message["Date"], message["Message-ID"] = formatdate(), make_msgid(domain="example.com")
        message.set_content("Your refund is on its way.")
        message.add_attachment(b"\x00\xff", maintype="image", subtype="png")
        with logged_in(mail) as smtp:
            refused = smtp.send_message(message)
            with pytest.raises(smtplib.SMTPRecipientsRefused) as error:
                smtp.sendmail("a@example.com", "nobody@example.com", "Hello")
            return refused, error.value.recipients, smtp.has_extn("size"), smtp.noop()

    refused = {"nobody@example.com": (550, b"unknown user")}
    assert replays(agent) == (refused, refused, True, (250, b"ok"))
    assert (mail.connections, len(mail.delivered)) == (1, 1)
    names = ["connect", "login", "sendmail!", "sendmail!", "noop", "quit"]
    assert steps() == [f"smtp.{name}" for name in names]
    assert "Your refund" in stored() and PASSWORD not in stored()


def test_a_login_by_hand_is_not_stored_and_its_failure_is_replayed(mail, replays, stored):
    secret = base64.b64encode(b"\0ann\0guess").decode()

    def agent():
        with smtplib.SMTP("127.0.0.1", mail.port) as smtp:
            with pytest.raises(smtplib.SMTPAuthenticationError) as error:
                smtp.login("ann", "guess")
            return error.value.smtp_code, smtp.does_esmtp, smtp.docmd("AUTH", f"PLAIN {secret}")

    assert replays(agent) == (535, True, (535, b"wrong password"))
    assert secret not in stored() and "guess" not in stored()


@pytest.mark.parametrize("by_hand", [False, True])
def test_a_fork_sends_only_if_allowed_and_then_logs_in_again(mail, journal, by_hand):
    text = runback.step(name="text")(lambda: "first")

    def agent():
        with logged_in(mail) as smtp:
            if by_hand:
                smtp.mail("a@example.com")
                smtp.rcpt("b@example.com")
                return smtp.data(text())
            return smtp.sendmail("a@example.com", ["b@example.com"], text())

    runback.agent(agent)()
    run = journal.show("last")
    assert journal.fork(run, at="text", result="second").status == "stopped"
    assert (mail.connections, len(mail.delivered)) == (1, 1)
    assert journal.fork(run, at="text", result="second", allow_effects=True).status == "ok"
    assert mail.delivered[1:] == [(["b@example.com"], b"second\r\n")]


def test_a_changed_message_is_drift(mail, journal):
    words = ["one"]
    runback.agent(lambda: logged_in(mail).sendmail("a@example.com", "b@example.com", words[0]))()
    words[0] = "two"
    assert journal.replay("last").verdict == "drift"


def test_inside_a_tool_it_is_no_step(mail, replays, steps):
    send = runback.effect(name="send")(lambda: logged_in(mail).noop())
    replays(lambda: send())
    assert steps() == ["send!"]


def test_a_run_from_before_these_steps_keeps_its_gap(mail, journal, monkeypatch, steps):
    with monkeypatch.context() as old:
        old.setattr("runback.runtime.base.environment.CAPTURE_VERSION", 0)
        old.setattr("runback.capture.versions.CAPTURE_VERSION", 0)
        runback.agent(lambda: logged_in(mail).quit())()
    assert steps() == []
    assert journal.replay("last").verdict == "unverifiable"


@pytest.mark.slow
def test_a_crash_while_sending_waits_for_a_person(mail, killed, journal):
    mail.before_reply = lambda body: os.kill(int(os.readlink("pid")), signal.SIGKILL)
    killed(f"""
        import os, smtplib
        if "SURVIVE" not in os.environ:
            os.symlink(str(os.getpid()), "pid")
        with smtplib.SMTP("127.0.0.1", {mail.port}) as smtp:
            smtp.login("ann", {PASSWORD!r})
            assert smtp.sendmail("a@example.com", "b@example.com", "first") == {{}}
            smtp.sendmail("a@example.com", "b@example.com", "second")
    """)
    mail.before_reply = lambda body: None
    assert journal.resume("r").status == "waiting"
    assert mail.connections == 1
    journal.settle("r", 3, None)
    assert journal.resume("r").status == "ok"
    assert [body for _, body in mail.delivered] == [b"first\r\n", b"second\r\n"]
