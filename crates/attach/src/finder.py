import _signal
import sys


class VramscopeHook:
    has_started = False

    def find_spec(self, name: str, *_: object, **__: object) -> None:
        if name == "torch._C" and not self.has_started:
            self.has_started = True
            exec(LISTENER, globals())  # noqa: F821


try:
    _signal.signal(_signal.SIGKILL, _signal.SIG_DFL)
except OSError:
    # Only the main interpreter fails in this way. Any other could not end with a thread left.
    sys.meta_path.insert(0, VramscopeHook())
except ValueError:
    pass
