"""Git repositories for tests."""

import subprocess

_SETTINGS = ("user.name=Test", "user.email=test@example.com", "commit.gpgsign=false")


def git(*words):
    settings = [word for setting in _SETTINGS for word in ("-c", setting)]
    done = subprocess.run(["git", *settings, *words], capture_output=True, text=True, check=True)
    return done.stdout


def commit(*paths):
    """Commits these paths, or else the Python files, in a repository in the working folder."""
    git("init", "--quiet")
    git("add", "--", *(paths or ["*.py"]))
    git("commit", "--quiet", "--allow-empty", "--message", "A version")
