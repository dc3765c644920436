"""Python processes that start with the heavy libraries imported, which saves seconds each.

The server never imports this package or a host, so its children do that as any process does.
It is not multiprocessing's, since the launcher under test starts that one with its own imports.
"""

import gc
import importlib
import os
import runpy
import signal
import site
import socket
import subprocess
import sys
import tempfile
import types
from functools import cache
from multiprocessing.connection import Connection, Pipe
from pathlib import Path

LIBRARIES = (
    "torch._dynamo",  # Creating the first optimizer imports it.
    "torchvision",
    "timm",
    "pandas",
    "scipy.stats",
    "sklearn.linear_model",
    "transformers",
)
STREAMS = ("stdin", "stdout", "stderr")


@cache
def _server():
    """It ends when this process does, which closes the socket."""
    ours, theirs = socket.socketpair()
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    with theirs:
        process = subprocess.Popen(
            [sys.executable, __file__, str(theirs.fileno())],
            env=env | {"DOMAINBED_ICRM": "0"},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
        )
    return ours, process


def run(args, cwd, env, stdin, timeout):
    """Like `subprocess.run([sys.executable, *args])`, for `-c`, `-m` or a script."""
    ours, theirs = Pipe()
    with ours, tempfile.TemporaryDirectory() as folder:
        with theirs:
            socket.send_fds(_server()[0], [b"."], [theirs.fileno()])
        streams = [Path(folder, name) for name in STREAMS]
        streams[0].write_text(stdin)
        ours.send((args, Path(cwd).absolute(), env, streams))
        pid, code = ours.recv(), None
        try:
            if not ours.poll(timeout):
                raise subprocess.TimeoutExpired(args, timeout)
            code = ours.recv()
        finally:
            if code is None:
                os.kill(pid, signal.SIGKILL)
        return subprocess.CompletedProcess(args, code, *(path.read_text() for path in streams[1:]))


def _serve(requests):
    """Returns only in a child, with what it is to run. Another child reports its exit status."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while descriptors := socket.recv_fds(requests, 1, 1)[1]:
        with Connection(descriptors[0]) as client:
            if os.fork():
                continue
            requests.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            request = client.recv()
            if not (pid := os.fork()):
                return request
            try:
                client.send(pid)
                client.send(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
            finally:
                os._exit(0)
    os._exit(0)


def _start_up(cwd, env, streams):
    """What a new interpreter does before it runs its program."""
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    for number, path in enumerate(streams):
        with path.open("ab" if number else "rb") as file:
            os.dup2(file.fileno(), number)
    sys.dont_write_bytecode = bool(env.get("PYTHONDONTWRITEBYTECODE"))
    folders = env["PYTHONPATH"].split(os.pathsep) if env.get("PYTHONPATH") else []
    sys.path[:0] = [str(Path(folder).absolute()) for folder in folders]
    importlib.invalidate_caches()
    sys.modules["numpy"].random.seed()
    sys.modules["torch"].default_generator.seed()
    sys.modules["_domainbed_icrm_boot"].install()
    sys.modules.pop("sitecustomize", None)
    site.execsitecustomize()


def _run_program(args):
    sys.orig_argv = [sys.executable, *args]
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    if args[0] == "-m":
        sys.argv = ["-m", *args[2:]]
        sys.path.insert(0, str(Path.cwd()))
        runpy._run_module_as_main(args[1])
    elif args[0] == "-c":
        sys.argv = ["-c", *args[2:]]
        sys.path.insert(0, "")
        exec(args[1], vars(main))
    else:
        sys.argv = args
        main.__file__ = str(Path(args[0]).absolute())
        sys.path.insert(0, str(Path(args[0]).resolve().parent))
        exec(compile(Path(args[0]).read_bytes(), main.__file__, "exec"), vars(main))


if __name__ == "__main__":
    del sys.path[0]  # The tests' own folder.
    gc.disable()
    for library in LIBRARIES:
        importlib.import_module(library)
    gc.freeze()  # No child walks these objects, at its exit least of all.
    gc.enable()
    args, *surroundings = _serve(socket.socket(fileno=int(sys.argv[1])))
    _start_up(*surroundings)
    _run_program(args)
