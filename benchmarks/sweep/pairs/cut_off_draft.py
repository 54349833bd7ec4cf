"""A reply that was cut off is mailed to the customer. The twin looks at why it ended."""

import os

import httpx
from openai import OpenAI

KIND = "check_fails"
SHOP = os.environ["SHOP_URL"]


def draft():
    messages = [{"role": "user", "content": "Tell Ann that order A-17 has shipped."}]
    return OpenAI().chat.completions.create(model="gpt-4o-mini", messages=messages).choices[0]


def send(text):
    httpx.post(f"{SHOP}/emails", json={"text": text}).raise_for_status()


def buggy():
    send(draft().message.content)


def fixed():
    choice = draft()
    if choice.finish_reason != "stop" or not choice.message.content:
        raise RuntimeError("The draft is incomplete.")
    send(choice.message.content)


def check(run):
    """Every email is whole."""
    emails = [step for step in run["steps"] if step["kind"] == "http"]
    return all("Kind regards" in str(email["input"]) for email in emails)
