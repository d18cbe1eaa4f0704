"""A chip from before the 910B. Tests raise its flag."""

flag = False


def is_support_inf_nan():
    return False


def npu_check_overflow(grad):
    global flag
    raised, flag = flag, False
    return raised
