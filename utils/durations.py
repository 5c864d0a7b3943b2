"""Parses and formats durations."""

import re

_UNITS = {"s": 1, "m": 60, "": 60, "h": 3600, "d": 86400}


def parse_duration(text: str) -> float:
    """Convert `90s`, `30m`, `12h`, `2d` or any of Slurm's time formats to seconds.

    A bare number means minutes, as in Slurm.
    """
    if match := re.fullmatch(r"(\d{1,9}(?:\.\d+)?)([smhd]?)", text.strip()):
        return float(match[1]) * _UNITS[match[2]]
    match = re.fullmatch(r"(?:(\d{1,9})-)?(\d{1,9}(?::\d{1,9}){0,2})", text.strip())
    if not match:
        raise ValueError(text)
    parts = [int(part) for part in match[2].split(":")]
    units = (60, 1) if match[1] is None and len(parts) == 2 else (3600, 60, 1)
    return int(match[1] or 0) * 86400 + sum(p * u for p, u in zip(parts, units, strict=False))


def format_duration(seconds: float) -> str:
    minutes, second = divmod(round(seconds), 60)
    hours, minute = divmod(minutes, 60)
    days, hour = divmod(hours, 24)
    return (f"{days}d " if days else "") + f"{hour}:{minute:02}:{second:02}"
