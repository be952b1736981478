from pathlib import Path


def resident_mib(peak: bool = False) -> float:
    """This process's resident memory, as the operating system counts it."""
    fields = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(fields["VmHWM" if peak else "VmRSS"].split()[0]) / 1024
