"""The OpenAI SDK retries the start of a paid job by itself. The twin turns that off."""

from openai import OpenAI

KIND = "repeated_effect"


def start_tuning(client):
    return client.fine_tuning.jobs.create(model="gpt-4o-mini", training_file="file-1").id


def buggy():
    return start_tuning(OpenAI())


def fixed():
    return start_tuning(OpenAI(max_retries=0))
