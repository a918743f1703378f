def load() -> None:
    import _ctypes

    # Python runs no signal handler while it unpacks an iterator, so none can raise in here and be lost.
    libraries = map(_ctypes.dlopen, [bytes.fromhex("AGENT_IN_HEX")])
    functions = map(_ctypes.dlsym, libraries, ["vramscope_attach"])
    try:  # noqa: SIM105
        _ = [*map(_ctypes.call_function, functions, [()])]
    except OSError:
        pass  # vramscope has been uninstalled.
