from dataclasses import dataclass
from enum import Enum

import torch


class Format(Enum):
    E4M3 = (torch.float8_e4m3fn, torch.float8_e4m3fn)
    HYBRID = (torch.float8_e4m3fn, torch.float8_e5m2)


@dataclass
class DelayedScaling:
    margin: int = 0
    fp8_format: Format = Format.HYBRID
    amax_history_len: int = 1024
    reduce_amax: bool = True


@dataclass(kw_only=True)
class Float8CurrentScaling:
    fp8_format: Format = Format.HYBRID


@dataclass(kw_only=True)
class MXFP8BlockScaling:
    fp8_format: Format = Format.E4M3
