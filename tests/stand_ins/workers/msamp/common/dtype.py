from typing import NamedTuple


class QType(NamedTuple):
    mantissa_bits: int
    least_exponent: int
    largest: float


class Dtypes:
    kfloat8_e4m3 = QType(3, -6, 448.0)
    kfloat8_e5m2 = QType(2, -14, 57344.0)
    kfloat16 = QType(10, -14, 65504.0)
