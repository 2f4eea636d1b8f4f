"""Connects to Ray, or starts an embedded one."""

import logging
import os
import secrets
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from importlib import import_module
from pathlib import Path

from zsvc.errors import ZsvcError
from zsvc.models.memory import suspend_gc
from zsvc.runtime.ray_compat import isolate_embedded_ray

EMBEDDED_ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too, this makes every Ray process listen on loopback
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # under `uv run`, workers would upload the project and install it again
    "RAY_worker_niceness": "0",  # at Ray's 15, any other busy process starves the job
    "RAY_enable_pipe_based_agent_to_parent_health_check": "1",  # an agent's standard input closes when the raylet ends
}
ABRUPT_EXIT_MESSAGE = (
    "zsvc: the job's process ended abruptly: it was killed, or Ray's raylet on this machine died. "
    "Check whether the machine ran out of memory. The same command resumes."
)
_AUTH_TOKEN = secrets.token_hex(32)  # one for the process, since Ray's core keeps the first token that it reads


@contextmanager
def ray_session(module: str = "zsvc.runtime.stages") -> Iterator[None]:
    """Ray for the duration of a job: the caller's connection, else the cluster at RAY_ADDRESS, else an embedded one.

    `module` is what the job imports next. It is imported before connecting, since a cluster's nodes then unpack
    --working-dir, and one that shares the driver's machine first deletes the driver's copy.
    """
    if "ray" in sys.modules and sys.modules["ray"].is_initialized():
        yield
        return
    is_embedded = os.environ.get("RAY_ADDRESS", "local") in ("", "local")  # `ray job submit` sets it
    with ExitStack() as stack:
        if is_embedded:
            stack.enter_context(_set_environment(EMBEDDED_ENVIRONMENT))
            if not os.environ.keys() & {"RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH"}:  # or Ray would write one under HOME
                stack.enter_context(_set_environment({"RAY_AUTH_TOKEN": _AUTH_TOKEN}))
        stack.enter_context(report_abrupt_exit())
        with suspend_gc():
            import_module("ray.data")
            import_module(module)
        if "RAY_BACKEND_LOG_LEVEL" not in os.environ:  # Ray's core logs harmless notes about Ray Data as errors
            stack.enter_context(_set_environment({"RAY_BACKEND_LOG_LEVEL": "fatal"}))
        with _suppress_stderr():  # where Ray announces that level
            stack.enter_context(_start_embedded_ray() if is_embedded else _connect_to_cluster())
        _silence_ray_data()
        yield


@contextmanager
def report_abrupt_exit() -> Iterator[None]:
    """Print a message if this process ends inside the block, as Ray's core makes it do when it loses its raylet.

    No Python code runs then, so a child process prints it when its standard input closes.
    """
    script = f"import sys; sys.stdin.read(); sys.exit({ABRUPT_EXIT_MESSAGE!r})"
    with subprocess.Popen([sys.executable, "-ISc", script], stdin=subprocess.PIPE, start_new_session=True) as child:
        try:
            yield
        finally:
            child.kill()


@contextmanager
def _set_environment(variables: Mapping[str, str]) -> Iterator[None]:
    originals = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(originals)


@contextmanager
def _suppress_stderr() -> Iterator[None]:
    sys.stderr.flush()
    with os.fdopen(os.dup(2), "wb") as original, Path(os.devnull).open("wb") as null_device:
        os.dup2(null_device.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(original.fileno(), 2)


@contextmanager
def _connect_to_cluster() -> Iterator[None]:
    import ray

    try:
        ray.init(logging_level=logging.ERROR, log_to_driver=False)
    except (ConnectionError, ray.exceptions.AuthenticationError) as error:
        raise ZsvcError(f"cannot join the Ray cluster at RAY_ADDRESS={os.environ['RAY_ADDRESS']}: {error}") from None
    try:
        yield
    finally:
        ray.shutdown()


@contextmanager
def _start_embedded_ray() -> Iterator[None]:
    import ray

    with isolate_embedded_ray(), ExitStack() as stack:
        stack.callback(ray.shutdown)
        try:
            ray.init(
                address="local",
                include_dashboard=False,
                logging_level=logging.ERROR,
                log_to_driver=False,
                resources={"TPU": 0},  # detecting one requests the metadata server too
            )
        except Exception as error:
            reason = str(error).strip().partition("\n")[0].rstrip(".")
            remedy = "It needs a temporary directory with free space and a short path; RAY_TMPDIR names another."
            raise ZsvcError(f"cannot start Ray: {reason}. {remedy}") from error
        yield


def _silence_ray_data() -> None:
    """Silence Ray's own console handlers. Its log files, and handlers that the caller added, still get everything."""
    import ray.data

    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = False
    context.print_on_execution_start = False
    for name in ("ray", "ray.data"):
        for handler in logging.getLogger(name).handlers:
            if isinstance(handler, logging.StreamHandler) and type(handler).__module__.startswith("ray."):
                handler.setLevel(logging.CRITICAL)
