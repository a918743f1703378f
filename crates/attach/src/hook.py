import _signal


class Hook:
    def __call__(self, *_: object) -> None:
        exec(LOADER, {})  # noqa: F821

    def __del__(self, signal: object = _signal.signal) -> None:
        # The job has taken SIGURG for itself.
        try:  # noqa: SIM105
            signal(MARK, 0)  # noqa: F821
        except (OSError, ValueError):
            pass


try:
    _signal.signal(_signal.SIGURG, Hook())
    _signal.siginterrupt(_signal.SIGURG, False)
    _signal.signal(MARK, slice)  # noqa: F821
except ValueError:
    pass  # Only the main interpreter has signals.
