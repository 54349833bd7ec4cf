"""Every module has to load on a system that is neither Linux nor POSIX.

Run as a script, this file imports them all. Only Runback's own code is shown the lesser system,
since Python's library and the dependencies are built for the real one.
"""

import builtins
import errno
import importlib
import os
import re
import subprocess
import sys
from pathlib import Path
from types import ModuleType

SOURCE = Path(__file__).parents[1] / "src"
ABSENT_MODULES = {"fcntl", "grp", "posix", "pty", "pwd", "readline", "resource", "termios", "tty"}
ABSENT_NAMES = {
    "os": "fork.*|register_at_fork|gete?[ug]id|getp?gid|getpgrp|setsid|killpg|tcgetpgrp|uname|nice"
    "|sysconf|p(read|write)v?|f?datasync|[fl]?ch(own|root)|fch(mod|dir)|posix_.*|sched_.*|mkfifo"
    "|f?statvfs|.*xattrs?|openpty|pipe2|wait[34]?|waitid|spawn.pe?|W(NOHANG|IF.*)"
    "|O_(NO(NBLOCK|FOLLOW|CTTY|ATIME)|DIRECTORY|CLOEXEC|PATH|TMPFILE|D?SYNC)",
    "signal": "SIG(?!(ABRT|FPE|ILL|INT|SEGV|TERM|_DFL|_IGN)$).*|alarm|pause|.etitimer|pthread_.*",
    "socket": "AF_UNIX|MSG_(NOSIGNAL|DONTWAIT)|SO_(REUSEPORT|PEERCRED)|SCM_.*|(send|recv)_fds",
    "select": "e?poll|E?POLL.*",
    "time": "tzset|clock_gettime.*|CLOCK_.*",
}
DIFFERENT = {"sys": {"platform": "win32"}, "os": {"name": "nt"}}


def test_every_module_loads_without_what_only_posix_has():
    done = subprocess.run([sys.executable, __file__], capture_output=True, text=True, check=False)
    assert (done.returncode, done.stdout) == (0, ""), done.stderr


class Lesser(ModuleType):
    def __getattr__(self, name):
        if re.fullmatch(ABSENT_NAMES.get(self.__name__, ""), name):
            raise AttributeError(f"{self.__name__}.{name} is not there")
        real = getattr(sys.modules[self.__name__], name)
        return DIFFERENT.get(self.__name__, {}).get(name, real)


def is_ours(frame):
    return frame.f_code.co_filename.startswith(str(SOURCE))


def lesser_import(name, *args, real=builtins.__import__, **kwargs):
    if not is_ours(sys._getframe(1)):
        return real(name, *args, **kwargs)
    if name in ABSENT_MODULES:
        raise ImportError(f"{name} is not there")
    module = real(name, *args, **kwargs)
    return Lesser(module.__name__) if module.__name__ in (*ABSENT_NAMES, *DIFFERENT) else module


def hide_proc(event, args):
    if event in ("open", "os.listdir", "os.scandir") and str(args[0]).startswith("/proc"):
        frame = sys._getframe(1)
        while frame.f_code.co_name != "<module>" and not is_ours(frame) and frame.f_back:
            frame = frame.f_back
        if is_ours(frame):
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), args[0])


def import_all():
    builtins.__import__ = lesser_import
    sys.addaudithook(hide_proc)
    sys.path.insert(0, str(SOURCE))
    for file in sorted(SOURCE.rglob("*.py")):
        name = ".".join(file.relative_to(SOURCE).with_suffix("").parts).removesuffix(".__init__")
        # These are programs, which start when they are loaded.
        if file.parent.name.endswith("boot") or file.stem == "__main__":
            continue
        try:
            importlib.import_module(name)
        except ModuleNotFoundError as absent:
            # An extra that is not installed.
            if absent.name.startswith("runback"):
                raise
        except Exception as problem:
            print(f"{name}: {problem!r}")


if __name__ == "__main__":
    import_all()
