import _ctypes
import _signal
import _thread
import posix
import sys


def listen(name_thread: object) -> None:
    name_thread()
    while True:
        _signal.sigwait([SIGNAL])  # noqa: F821
        exec(LOADER, {})  # noqa: F821


def start() -> None:
    prctl = _ctypes.dlsym(_ctypes.dlopen(None), "prctl")
    set_name = (15, THREAD_NAME.encode())  # noqa: F821
    mask = _signal.pthread_sigmask(_signal.SIG_BLOCK, [])
    try:
        # The thread inherits this mask, so it takes none of the job's signals.
        _signal.pthread_sigmask(_signal.SIG_BLOCK, _signal.valid_signals())
        _thread.start_new_thread(listen, (lambda: _ctypes.call_function(prctl, set_name),))
    except RuntimeError:
        pass  # No more threads are allowed.
    finally:
        _signal.pthread_sigmask(_signal.SIG_SETMASK, mask)


def start_in_child() -> None:
    # A child of `subprocess` runs only its `preexec_fn`, which may need to be the only thread.
    forker = sys._getframe().f_back
    if forker is None or forker.f_globals.get("__name__") != "subprocess":
        start()


posix.register_at_fork(after_in_child=start_in_child)
start()
