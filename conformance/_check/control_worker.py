"""A worker that runs built-in controls, and no code of the user's."""

from pathlib import Path

from kernelgate._declare.builtin_controls import controls_in
from kernelgate._judge.request import CheckReply, Request
from kernelgate._run.checker import Checker
from kernelgate._run.worker import attach, serve
from kernelgate.runners._drivers.torch import process


def main() -> None:
    connection, heartbeat = attach()
    process.watch_from_import()
    checker = Checker(connection.recv(), heartbeat, is_worker=True)

    def check(file: str, name: str, request: Request, siblings: object) -> CheckReply:
        reply = checker.check(next(each for each in controls_in(Path(file)) if each.name == name), request)
        reply.cause = None
        return reply

    serve(connection, lambda method: check if method == "check" else getattr(checker, method))


if __name__ == "__main__":
    main()
