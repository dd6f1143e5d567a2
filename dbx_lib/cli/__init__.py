"""The `dbx-lib` command, and its twin for Databricks' wheel tasks: they parse and print."""

import argparse
import contextlib
import dataclasses
import json
import os
import shlex
import sys
import time
import traceback
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

import yaml

from dbx_lib.api import COMMANDS
from dbx_lib.cli.arguments import make_parser
from dbx_lib.config.document import map_text
from dbx_lib.errors import InputError, RunError
from dbx_lib.launch.membership import horovod_place
from dbx_lib.redaction import redact, redact_setting


@contextlib.contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """By descriptor too, since the JVM and users' builders print as they like."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)


def _call(arguments: dict[str, Any]) -> Any:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
    words = " ".join(arguments[key] for key in ("command", "kind") if key in arguments)
    keywords = {k: v for k, v in arguments.items() if k not in ("command", "kind", "json")}
    return COMMANDS[words](**keywords)


def _describe(result: Any, command: str, as_json: bool) -> str:
    if command == "init":
        file = shlex.quote(redact_setting(result))
        return f"Wrote {file}. Read it, and then run: dbx-lib check {file}"
    if command == "pack":
        entries = yaml.safe_dump(result, sort_keys=False, allow_unicode=True).rstrip()
        return json.dumps(result) if as_json else entries
    if not as_json:
        return redact(str(result))
    return json.dumps(map_text(dataclasses.asdict(result), redact_setting))


def _show(result: Any, arguments: dict[str, Any]) -> None:
    if (horovod_place() or (0,))[0] == 0:  # under horovodrun, every rank is here
        text = _describe(result, arguments["command"], arguments.get("json", False))
        encoding = sys.stdout.encoding or "utf-8"  # a file's name may be in any
        print(text.encode(encoding, "backslashreplace").decode(encoding))


def _find_failure(result: Any, command: str) -> InputError | RunError | None:
    """Of a command that returns its verdict."""
    if command in ("check", "doctor") and not result.ok:
        return (InputError if command == "check" else RunError)("\n".join(result.errors))
    return RunError(str(result)) if command == "register" and not result.registered else None


def _status_of(error: Exception) -> int:
    return 2 if isinstance(error, InputError) else 1


def main(argv: Sequence[str] | None = None) -> None:
    arguments = vars(make_parser().parse_args(argv))
    is_training = arguments["command"] in ("train", "tune", "demo")
    try:
        with _stdout_to_stderr():
            result = _call(arguments)
    except (InputError, RunError) as error:
        message, status = str(error), _status_of(error)
    except KeyboardInterrupt:
        advice = " The same command goes on from the last checkpoint." * is_training
        message, status = f"Interrupted.{advice}", 1
    except Exception:
        message, status = traceback.format_exc().rstrip(), 1
    else:
        _show(result, arguments)
        if failure := _find_failure(result, arguments["command"]):
            raise SystemExit(_status_of(failure))
        return
    print(f"dbx-lib: {redact(message)}", file=sys.stderr)
    raise SystemExit(status)


class _TaskParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"The task's parameters are wrong: {message}. {self.format_usage()}")


def task(argv: Sequence[str] | None = None) -> None:
    """Returns on success and raises on failure, since a wheel task must not call `sys.exit`."""
    arguments = vars(make_parser(_TaskParser).parse_args(argv))
    began = time.time()
    _show(result := _call(arguments), arguments)
    if failure := _find_failure(result, arguments["command"]):
        raise failure
    if getattr(result, "status", None) != "paused":
        return
    steps, minutes = arguments.get("max_steps"), arguments.get("max_minutes")
    if not ((steps and result.step >= steps) or (minutes and time.time() >= began + 60 * minutes)):
        # Or the job would go on to its next task, and never retry this one.
        raise RunError("The task was told to stop. It has saved, and a retry goes on from there.")
