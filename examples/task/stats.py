def median(values: list[float]) -> float:
    middle = len(values) // 2
    return values[middle]
