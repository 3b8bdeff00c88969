"""Number formats that the terminal output, the HTML report and the model card share."""


def format_number(value: float | None, unit: str, divisor: float = 1) -> str:
    """Format `value / divisor` with one decimal, or two below 10 unless it is a percentage. None is "-"."""
    if value is None:
        return "-"
    scaled_value = value / divisor
    decimals = 1 if unit == "%" or scaled_value >= 10 else 2
    return f"{scaled_value:.{decimals}f}{unit}"


def format_percent(value: float | None) -> str:
    return format_number(value, "%")


def format_milliseconds(milliseconds: float | None) -> str:
    return format_number(milliseconds, " ms")


def format_millions(count: int | None) -> str:
    return format_number(count, " M", 1e6)


def format_megabytes(byte_count: int | None) -> str:
    return format_number(byte_count, " MB", 1e6)
