"""NVML's own figure, to check the ledger against."""

import ctypes
import json
import subprocess
import time


def used_bytes(index=0):
    nvml, handle = ctypes.CDLL("libnvidia-ml.so.1"), ctypes.c_void_p()
    memory = (ctypes.c_uint64 * 5)(0x02000028)
    assert nvml.nvmlInit_v2() == 0
    assert nvml.nvmlDeviceGetHandleByIndex_v2(index, ctypes.byref(handle)) == 0
    # A MIG card gives its figures only by instance.
    instance = ctypes.c_void_p()
    is_mig = nvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, 0, ctypes.byref(instance)) == 0
    assert nvml.nvmlDeviceGetMemoryInfo_v2(instance if is_mig else handle, memory) == 0
    return memory[4]


def await_agreement(recording):
    """Waits until the running recording shows what NVML does, and returns both."""
    deadline = time.monotonic() + 20
    while True:
        report = subprocess.run(["vramscope", "report", recording, "--json", "-"], capture_output=True)
        devices = json.loads(report.stdout)["devices"]
        now = next((device["now"] for device in devices if device["device"] == "gpu:0"), {})
        if now.get("used_bytes") == used_bytes() or time.monotonic() > deadline:
            return {"now": now, "nvml": used_bytes()}
