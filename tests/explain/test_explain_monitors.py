"""gpustat, nvitop, nvidia-smi's other modes, and series of samples."""

import pytest
from explaining import MIB, alarm, alarms, report, smi


def clock(seconds):
    return f"{3 + seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}"


def gpustat(used, seconds=0):
    return (
        f"node7   Thu Jan  2 {clock(seconds)} 2031  550.54\n"
        f"[0] NVIDIA A40 | 44°C,  97 % | {used + 8} / 46068 MB | ada:python/4001({used}M) root:Xorg/9(4M)\n"
    )


def nvitop(used, seconds=0, compact=False):
    memory = f"{used + 8:7}MiB / 46068MiB"
    full = [
        "│   0  NVIDIA A40          On   │ 00000000:02:00.0 Off │                    0 │ MEM: ███▍ 23.5% │",
        f"│ N/A   44C    P0    78W / 300W │ {memory}│     97%      Default │ UTL: ███ 97%    │",
    ]
    short = [f"│   0 N/A  44C  P0   78W / 300W │ {memory}│     97%      Default │"]
    return "\n".join(
        [
            f"Thu Jan 02 {clock(seconds)} 2031",
            "╒═══════════════════════════════╕",
            "│ NVITOP 1.4.2       Driver Version: 550.54      CUDA Driver Version: 12.4 │",
            *(short if compact else full),
            "│ Processes:                                                     ada@node7 │",
            "│ GPU     PID      USER  GPU-MEM %SM %GMBW  %CPU  %MEM     TIME  COMMAND   │",
            f"│   0    4001 C     ada {used}MiB  97    40 101.2   1.3  1:02:03  python train.py │\n",
        ]
    )


def query(used, seconds=0):
    return f"""
==============NVSMI LOG==============

Timestamp                                 : Thu Jan  2 {clock(seconds)} 2031
Attached GPUs                             : 1
GPU 00000000:02:00.0
    Product Name                          : NVIDIA A40
    FB Memory Usage
        Total                             : 46068 MiB
        Reserved                          : 620 MiB
        Used                              : {used + 8} MiB
    BAR1 Memory Usage
        Total                             : 65536 MiB
        Used                              : 3 MiB
    Processes
        GPU instance ID                   : N/A
        Process ID                        : 4001
            Type                          : C
            Name                          : python
            Used GPU Memory               : {used} MiB
"""


def pmon(used, seconds=0):
    heading = "#Date       Time        gpu     pid  type    fb  ccpm  command\n" * (seconds % 600 == 0)
    rows = [f"  0  4001  C  {used}  0  python", "  1     -  -     -  -  -"]
    return heading + "".join(f" 20310102   {clock(seconds)}  {row}\n" for row in rows)


def csv(used, seconds=0):
    heading = "timestamp, memory.used [MiB], memory.total [MiB]\n" * (seconds == 0)
    return f"{heading}2031/01/02 {clock(seconds)}.250, {used} MiB, 46068 MiB\n"


def table(used, seconds=0):
    return f"Thu Jan  2 {clock(seconds)} 2031\n" + smi([used + 8], [(0, 4001, "C", "python", used)])


def compact_nvitop(used, seconds=0):
    return nvitop(used, seconds, compact=True)


@pytest.mark.parametrize("monitor", [gpustat, nvitop, compact_nvitop, query, pmon])
def test_one_sample_is_shown(monitor):
    for text in monitor(9000), monitor(9000).replace("\n", "\r\n").encode("utf-16"):
        verdict = report(text)
        [device] = verdict["devices"]
        row = device["peak"]["rows"][0]
        assert (verdict["findings"], device["device"]) == ([], "gpu:0")
        assert (row["pid"], row["name"], row["bytes"]) == (4001, "python", 9000 * MIB)
        if monitor is not pmon:
            assert (device["peak"]["used_bytes"], device["total_bytes"]) == (9008 * MIB, 46068 * MIB)


@pytest.mark.parametrize("monitor", [gpustat, nvitop, query, pmon, csv, table])
@pytest.mark.parametrize("count", [8, 700])
def test_a_series_that_climbs_is_growth_with_its_rate(monitor, count):
    finding = alarm("".join(monitor(2000 + 30 * sample, 10 * sample) for sample in range(count)))
    assert finding["device"] == "gpu:0"
    assert finding["growth"]["bytes_per_second"] == pytest.approx(3 * MIB)
    assert "180 MiB a minute" in finding["summary"]


@pytest.mark.parametrize(
    "used",
    [
        lambda sample: min(500 * sample, 9000),
        lambda sample: 9000 + 3000 * (sample % 7),
        lambda sample: 9000 + 4000 * (sample > 50),
        lambda sample: 20000 - 20000 // (sample + 1),
    ],
    ids=["start-up", "sawtooth", "one-step", "levelling-off"],
)
def test_a_series_that_settles_is_not(used):
    assert alarms("".join(csv(used(sample), sample) for sample in range(100))) == []


def test_gpustat_without_pids_shows_a_stray_for_each_other_rank():
    def rows(first):
        held = [first, "ada(30000M)", "ada(30000M)"]
        return "".join(
            f"[{gpu}] A40 | 40°C,  99 % | 34000 / 46068 MB | {own}\n" for gpu, own in enumerate(held)
        )

    finding = alarm(rows("ada(30000M) ada(1800M) ada(1800M)"))
    assert (finding["kind"], finding["device"], finding["bytes"]) == ("stray-context", "gpu:0", 3600 * MIB)
    assert "stray-context" not in str(alarms(rows("ada(30000M) bob(1800M) bob(1800M)")))
