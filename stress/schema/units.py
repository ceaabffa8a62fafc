"""Quantities as people type and read them. Parsers raise ValueError with what they expect."""

import math
import os
import re
import shlex
import subprocess
from datetime import datetime, timezone

NUMBER = r"(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?"
SECONDS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "min": 60, "m": 60}
SECONDS |= {"h": 3600, "d": 86400}
KB, MB, GB = 1 << 10, 1 << 20, 1 << 30
LARGEST = 1e15  # keeps every count and size inside an int64
LONGEST_S = 3650 * 86400


def parse_number(text: str, least: float = 0, *, exclusive: bool = False) -> float:
    value = float(text) if re.fullmatch(f"[-+]?{NUMBER}", text.strip().lower()) else math.nan
    if not least <= value <= LARGEST or (exclusive and value == least):
        bound = "above" if exclusive else "of at least"
        raise ValueError(f"expected a number {bound} {least:g}, up to {LARGEST:g}")
    return value


def parse_whole(text: str, least: int = 1, most: int = int(LARGEST)) -> int:
    digits = text.strip().lower().replace("_", "")
    value = float(digits) if re.fullmatch(r"\d+|\d+e\d+|\d+\.0", digits) else math.nan
    if not least <= value <= most:
        upper = f" to {most}" if most < LARGEST else " up"
        raise ValueError(f"expected a whole number from {least}{upper}")
    return int(value)


def parse_seconds(text: str) -> float:
    """Read 90, 250ms or 1h30m. A bare number is seconds."""
    compact = text.lower().replace(" ", "").replace("\N{GREEK SMALL LETTER MU}", "µ")
    if re.fullmatch(NUMBER, compact):
        compact += "s"
    part = f"({NUMBER})({'|'.join(SECONDS)})"
    parts = [] if re.sub(part, "", compact) else re.findall(part, compact)
    seconds = sum(float(number) * SECONDS[unit] for number, unit in parts)
    if not 0 < seconds <= LONGEST_S:
        raise ValueError("expected a time above zero and under ten years, such as 30s or 1h30m")
    return seconds


def parse_bytes(text: str) -> int:
    """Read 4096, 64K, 512MB or 1.5GiB. Every unit is a power of 1024."""
    match = re.fullmatch(f"({NUMBER}) *(?:([kmgt])i?)?b?", text.strip().lower())
    size = float(match[1]) * 1024 ** " kmgt".index(match[2] or " ") if match else 0
    if not 1 <= size <= LARGEST:
        raise ValueError("expected a size such as 512MB or 2GB")
    return int(size)


def parse_cpus(text: str) -> tuple[int, ...]:
    """Read a list such as 0,2-5."""
    cpus: list[int] = []
    for part in text.split(","):
        match = re.fullmatch(r"(\d{1,4})(?:-(\d{1,4}))?", part.strip())
        if not match or int(match[2] or match[1]) < int(match[1]):
            raise ValueError("expected CPU numbers such as 0,2-5")
        cpus += range(int(match[1]), int(match[2] or match[1]) + 1)
    return tuple(dict.fromkeys(cpus))


def figure(value: float) -> str:
    """Three significant digits, without an exponent for large values."""
    return f"{value:,.0f}" if abs(value) >= 99.95 else f"{value:.3g}"


def show_ms(ms: float) -> str:
    if ms >= 999.5:
        return f"{figure(ms / 1000)} s"
    return f"{figure(ms)} ms" if ms >= 0.9995 else f"{figure(ms * 1000)} µs"


def show_bytes(size: float) -> str:
    for unit, scale in (("GB", GB), ("MB", MB), ("KB", KB)):
        if abs(size) >= scale:
            return f"{figure(size / scale)} {unit}"
    return f"{figure(size)} B"


def show_clock(seconds: float) -> str:
    minutes, second = divmod(round(seconds), 60)
    hours, minute = divmod(minutes, 60)
    days, hour = divmod(hours, 24)
    return f"{days}d {hour}:{minute:02}:{second:02}" if days else f"{hour}:{minute:02}:{second:02}"


def show_shape(shape: tuple[int | str | None, ...] | None) -> str:
    if shape is None:
        return "any shape"
    joint = "x" if all(isinstance(dim, int) for dim in shape) else " x "
    return joint.join("?" if dim is None else str(dim) for dim in shape) or "scalar"


def counted(count: int, noun: str) -> str:
    ending = "" if count == 1 else "es" if noun.endswith("ch") else "s"
    return f"{count:,} {noun}{ending}"


def printable(text: str) -> str:
    """Spell out control characters, so that users' text cannot steer a terminal or break XML."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def timestamp(precision: str = "seconds") -> str:
    return datetime.now(timezone.utc).isoformat(timespec=precision)


def command_line(words: list[str]) -> str:
    """As it would be typed into this platform's shell."""
    return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)
